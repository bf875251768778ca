# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Remembers, for a moment, each handshake that a peer has left unanswered.

A peer's loads take turns. Without this, each turn would wait for a handshake of its
own to time out, and the last request would wait for them all.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.records import (
    Address,
)


class SilentHandshakes:
    """The caller holds the handshake lock."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._failed: dict[tuple[str, Address], tuple[float, Future[Any]]] = {}

    def note_failure(
        self, engine_id: str, address: Address, started_at: float, failed: Future[Any]
    ) -> None:
        if (now := self._clock()) - started_at > timing.SLOW_HANDSHAKE_S:
            self._failed[engine_id, address] = (
                now + timing.FAILED_HANDSHAKE_TTL_S,
                failed,
            )

    def recent(self, engine_id: str, address: Address) -> Future[Any] | None:
        now = self._clock()
        self._failed = {key: f for key, f in self._failed.items() if now < f[0]}
        return self._failed.get((engine_id, address), (0.0, None))[1]
