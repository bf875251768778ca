# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Shows the operator which peers hold blocks in quarantine, and takes their word
that one is dead."""

import queue
from collections.abc import Callable, Sequence

import msgspec

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.quarantine import (
    BlockQuarantine,
)
from vllm.logger import init_logger

logger = init_logger(__name__)

STUCK_PEERS_MSG = b"stuck_peers"
COMMAND = "python3 -m vllm.distributed.kv_transfer.stuck_peers"


class StuckPeers:
    """Runs in the scheduler. A peer is named by its side channel's `host:port`."""

    def __init__(self, clock: Callable[[], float], quarantine: BlockQuarantine) -> None:
        self._clock, self._quarantine = clock, quarantine
        self._written_off: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._logged: set[str] = set()
        self._next_log = 0.0

    def answer(self, frames: Sequence[bytes]) -> bytes | None:
        """On the side channel's thread, list the peers and write off any that the
        query names. Returns None if the query is of another kind."""
        try:
            kind, dead = msgspec.msgpack.decode(frames[-1], type=tuple[bytes, str])
        except (IndexError, ValueError, msgspec.DecodeError):
            return None
        if kind != STUCK_PEERS_MSG:
            return None
        # Only what is stuck now: a new engine may be given the same address.
        stuck = self._quarantine.stuck
        for request_id in (each for each in stuck if stuck[each] == dead):
            logger.warning("%s was declared dead; freeing %s.", dead, request_id)
            self._written_off.put(request_id)
        reply: bytes = msgspec.msgpack.encode(sorted(set(stuck.values())))
        return reply

    def on_step(self, host: str, port: int) -> set[str]:
        """Keep the log up to date, given our own side channel. Returns the requests
        whose transfers the workers are to forget."""
        addresses, now = self._quarantine.stuck_addresses, self._clock()
        for address in self._logged - addresses:
            logger.info("No transfer with %s is stuck any more.", address)
        if addresses - self._logged or (addresses and now >= self._next_log):
            self._next_log = now + timing.STUCK_LOG_INTERVAL_S
            logger.warning(
                "Transfers with %s are stuck, and keep %d KV cache blocks in "
                "quarantine. If such a peer no longer exists, run: %s --engine %s:%d "
                "--drop-peer HOST:PORT",
                ", ".join(sorted(addresses)),
                self._quarantine.num_stuck_blocks,
                COMMAND,
                host,
                port,
            )
        self._logged = addresses
        return {self._written_off.get() for _ in range(self._written_off.qsize())}
