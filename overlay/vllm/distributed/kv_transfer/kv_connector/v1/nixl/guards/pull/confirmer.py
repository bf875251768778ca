# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Holds back each read until its producers confirm that they still hold the blocks.

A read is one-sided, and succeeds whatever the blocks contain by then. So the reader
looks at each producer's status board afterwards, and only then releases the blocks.
"""

import time
import zlib
from collections.abc import Callable, Iterable

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.load_failure import (
    LoadFailure,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.pull.loads import (
    LoadState,
    PullLoads,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.status_board import (
    HELD,
    BoardReader,
    prefill_key,
)

_MAX_RELEASED = 65536
STALE_BLOCKS = (
    "The producer no longer holds this request's KV: it has been read before, or its "
    "lease has ended. To retry a request, repeat its prefill too"
)


class ReadConfirmer:
    """Takes loads from MOVING through CONFIRMING to DONE or FAILED."""

    def __init__(
        self, clock: Callable[[], float], loads: PullLoads, reader: BoardReader
    ) -> None:
        self._clock, self._loads, self._reader = clock, loads, reader
        # Prefills that we have released on a producer that has no board.
        self._released: dict[tuple[str, str], None] = {}

    def is_repeat(self, engine_id: str, prefill_id: str, agents: Iterable[str]) -> bool:
        """Whether we have already released this prefill on a producer that cannot
        tell us so itself. From now on we have."""
        if all(agent in self._reader.addresses for agent in agents):
            return False
        released = (engine_id, prefill_id) in self._released
        self._released[engine_id, prefill_id] = None
        if len(self._released) > _MAX_RELEASED:
            del self._released[next(iter(self._released))]
        return released

    def sign(self, release: bytes, request_id: str, agent: str) -> bytes:
        """Name the request in a release, so that two do not add up to one reader."""
        if agent not in self._reader.addresses:
            return release
        return release + f"/{zlib.crc32(request_id.encode())}".encode()

    def expect(self, request_id: str, agent: str) -> bool:
        """Call before a read. Returns whether the agent is going to confirm it."""
        load = self._loads.get(request_id)
        if load is None or agent not in self._reader.addresses:
            return False
        load.unconfirmed.add(agent)
        return True

    def settle(self, drained: set[str]) -> tuple[set[str], list[LoadFailure]]:
        """Take the loads whose reads have ended. Returns those that are now over."""
        asked = set(filter(self._ask, drained))
        done, failures = drained - asked, list[LoadFailure]()
        is_behind = not asked or self._loads.is_any_moving()
        give_up = self._clock() + (
            timing.CONFIRM_WAIT_BEHIND_READS_S if is_behind else timing.CONFIRM_WAIT_S
        )
        while True:
            for agent, request_id, state in self._reader.poll():
                load = self._loads.get(request_id)
                if load is not None and load.is_abandoned and state is not None:
                    load.unconfirmed.discard(agent)
                    load.is_peer_back = not load.unconfirmed
                if load is None or load.state is not LoadState.CONFIRMING:
                    continue
                load.unconfirmed.discard(agent)
                if state != HELD:
                    load.state = LoadState.FAILED
                    failures.append(
                        LoadFailure(request_id, "peer_disconnected")
                        if state is None
                        else LoadFailure(request_id, "stale_blocks", STALE_BLOCKS)
                    )
                    asked.discard(request_id)
                elif not load.unconfirmed:
                    done.add(request_id)
            if asked <= done or self._clock() > give_up:
                return done, failures
            time.sleep(timing.CONFIRM_POLL_INTERVAL_S)

    def ask_if_back(self, request_id: str) -> None:
        """Put a question to the producers of a load that has just been abandoned.

        Its reads may never end, for example if only their replies were lost. An
        answer then lets new loads start, and on a dead connection the question fails.
        """
        if (load := self._loads.get(request_id)) and load.is_abandoned:
            for agent in load.unconfirmed:
                self._reader.ask(agent, prefill_key(load.prefill_id), request_id)

    def _ask(self, request_id: str) -> bool:
        load = self._loads.get(request_id)
        if load is None or load.state is LoadState.FAILED or not load.unconfirmed:
            return False
        load.state = LoadState.CONFIRMING
        for agent in load.unconfirmed:
            self._reader.ask(agent, prefill_key(load.prefill_id), request_id)
        return True
