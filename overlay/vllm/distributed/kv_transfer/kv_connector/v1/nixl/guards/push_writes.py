# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A push producer's writes: how many may start, and which are stuck.

A write to a frozen consumer resumes when the consumer does. If its blocks had been
reused by then, the consumer would take another request's KV for its own.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.backlog import Backlog
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push_sender import Write
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.quarantine import (
    QuarantineRequests,
)

# Interval (s) at which to retry the writes that were put off, if none has ended.
_RETRY_INTERVAL_S = 0.1


class _Started(NamedTuple):
    peer: str
    address: str
    num_blocks: int
    at: float


class PushWrites:
    """A worker's writes, by the id of their prefill. The caller holds one lock."""

    def __init__(
        self, clock: Callable[[], float], limit: float, quarantine: QuarantineRequests
    ) -> None:
        """The writes to one consumer may hold `limit` blocks, or one prefill."""
        self._clock, self._limit, self._quarantine = clock, limit, quarantine
        self._backlog = Backlog(clock)
        self._started: dict[str, _Started] = {}
        self._stuck: set[str] = set()
        self._put_off: dict[tuple[str, int], Write] = {}
        self._next_retry = 0.0
        # Prefills that we have reported as sent, ahead of the worker.
        self._reported: set[str] = set()

    def start(self, write: Write, num_blocks: int, seconds: float) -> bool:
        """Whether to post a write now. If not, `take_retries` will return it."""
        if write.request_id in self._started:
            return True
        to = write.registration
        peer = to["decode_engine_id"]
        held = sum(w.num_blocks for w in self._started.values() if w.peer == peer)
        # No write passes an earlier one, or a large one might wait for ever.
        is_behind = any(
            other.registration["decode_engine_id"] == peer
            for other in self._put_off.values()
        )
        if held and (is_behind or held + num_blocks > self._limit):
            self.put_off(write)
            return False
        address = f"{to['decode_host']}:{to['decode_port']}"
        now = self._clock()
        self._started[write.request_id] = _Started(peer, address, num_blocks, now)
        self._backlog.add(write.request_id, peer, seconds)
        return True

    def put_off(self, write: Write) -> None:
        stage = write.registration.get("decode_pp_rank", 0)
        self._put_off[write.request_id, stage] = write

    def review(self, in_flight: Container[str], timeout: float) -> list[str]:
        """Note which writes have ended. Returns those that have just become stuck."""
        stuck = []
        for request_id, write in list(self._started.items()):
            if request_id not in in_flight:
                del self._started[request_id]
                self._backlog.note_arrival(request_id)
                self._backlog.remove(request_id)
                self._next_retry = 0.0
                if request_id in self._stuck:
                    self._stuck.remove(request_id)
                    self._quarantine.release(request_id)
            elif request_id not in self._stuck and self._backlog.is_overdue(
                request_id, write.at, timeout
            ):
                self._stuck.add(request_id)
                self._quarantine.hold(request_id)
                self._quarantine.mark_stuck(request_id, write.address)
                stuck.append(request_id)
        return stuck

    def take_retries(self) -> list[Write]:
        if not self._put_off or (now := self._clock()) < self._next_retry:
            return []
        self._next_retry = now + _RETRY_INTERVAL_S
        writes, self._put_off = self._put_off, {}
        return list(writes.values())

    def report(self, ended: set[str], stuck: list[str]) -> set[str]:
        """The prefills to report as sent, each once. The scheduler can forget one
        that is stuck, because the quarantine keeps its blocks."""
        news = ended - self._reported
        self._reported = (self._reported - ended).union(stuck)
        return news.union(stuck)
