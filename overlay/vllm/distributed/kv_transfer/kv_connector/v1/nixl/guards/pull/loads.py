# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The deadline of each load that a worker reads from a producer.

A load fails when it has made no progress for too long. Its reads cannot be cancelled,
so they are abandoned: the request gets its answer, and its blocks stay in quarantine
until the reads end.
"""

import enum
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.backlog import Backlog
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.quarantine import (
    QuarantineRequests,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.load_failure import (
    LoadFailure,
    timed_out,
)


class LoadState(enum.Enum):
    """A load goes through these in order, or jumps to FAILED."""

    CONNECTING = enum.auto()
    MOVING = enum.auto()
    CONFIRMING = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()


@dataclass
class Load:
    """One request's load on one worker.

    Attributes:
        engine_id: The producer.
        prefill_id: The producer's id for the request.
        address: The producer's side channel, as `host:port`.
        last_progress: When `position` last changed.
        state: How far the load is, which decides the request's answer.
        is_abandoned: Whether reads may write to the blocks after that answer.
        is_peer_back: Whether the producer has answered since it was abandoned.
        unconfirmed: The agents that have yet to confirm that they held the blocks.
        position: The state, and how many reads and confirmations were outstanding.

    """

    engine_id: str
    prefill_id: str
    address: str
    last_progress: float
    state: LoadState = LoadState.CONNECTING
    is_abandoned: bool = False
    is_peer_back: bool = False
    unconfirmed: set[str] = field(default_factory=set)
    position: tuple[LoadState, int] = (LoadState.CONNECTING, 0)


class PullLoads:
    """A worker's loads. Only for its main thread.

    Attributes:
        abandoned_reads: The handles of the abandoned loads, for the worker to poll.

    """

    def __init__(
        self, clock: Callable[[], float], quarantine: QuarantineRequests
    ) -> None:
        self._clock, self._quarantine = clock, quarantine
        self._loads: dict[str, Load] = {}
        self._backlog = Backlog(clock)
        self._next_review = 0.0
        self.abandoned_reads: dict[str, list[Any]] = {}

    def add(
        self,
        request_id: str,
        engine_id: str,
        prefill_id: str,
        address: str = "",
        seconds: float = 0.0,
    ) -> None:
        """Take a load whose bytes may need so many seconds beyond the timeout."""
        self._loads[request_id] = Load(engine_id, prefill_id, address, self._clock())
        self._backlog.add(request_id, engine_id, seconds)

    def note_drained(self, request_ids: Iterable[str]) -> None:
        """The reads of these loads have ended."""
        for request_id in request_ids:
            self._backlog.note_arrival(request_id)

    def is_any_moving(self) -> bool:
        return any(load.state is LoadState.MOVING for load in self._loads.values())

    def get(self, request_id: str) -> Load | None:
        return self._loads.get(request_id)

    def set_state(self, request_ids: Iterable[str], state: LoadState) -> None:
        """Move loads on. One that has failed stays so."""
        for load in filter(None, map(self._loads.get, request_ids)):
            if load.state is not LoadState.FAILED:
                load.state = state

    def stalled_engines(self) -> set[str]:
        """The producers that an abandoned read still waits for."""
        return {self._loads[each].engine_id for each in self.abandoned_reads}

    def silent_engines(self) -> set[str]:
        """Those of them that have not answered since."""
        loads = (self._loads[each] for each in self.abandoned_reads)
        return {load.engine_id for load in loads if not load.is_peer_back}

    def expire(
        self, reads: MutableMapping[str, list[Any]], timeout: float
    ) -> list[LoadFailure]:
        """Fail the loads that make no progress, and take their handles from `reads`."""
        if (now := self._clock()) < self._next_review:
            return []
        self._next_review = now + timing.REVIEW_INTERVAL_S
        failures = []
        for request_id, load in self._loads.items():
            if load.is_abandoned or load.state is LoadState.DONE:
                continue
            handles = reads.get(request_id, ())
            position = load.state, len(handles) + len(load.unconfirmed)
            if position != load.position:
                load.position, load.last_progress = position, now
                self._backlog.renew(request_id)
            elif self._backlog.is_overdue(request_id, load.last_progress, timeout):
                load.state = LoadState.FAILED
                failures.append(timed_out(request_id, timeout))
                if handles:
                    load.is_abandoned = True
                    self.abandoned_reads[request_id] = reads.pop(request_id)
                    self._quarantine.hold(request_id)
                    self._quarantine.mark_stuck(request_id, load.address)
                    self._backlog.remove(request_id)
        return failures

    def end_abandoned(self, ended: Iterable[str], failed: Iterable[str]) -> set[str]:
        """Free the blocks whose reads have `ended`. Returns the engines that failed."""
        engines = {self._loads[request_id].engine_id for request_id in failed}
        for request_id in ended:
            del self._loads[request_id]
            self._quarantine.release(request_id)
        return engines

    def forget(self, reported: Iterable[str]) -> None:
        """The scheduler has been told that these loads are over."""
        for request_id in reported:
            if (load := self._loads.get(request_id)) and not load.is_abandoned:
                del self._loads[request_id]
                self._backlog.remove(request_id)
