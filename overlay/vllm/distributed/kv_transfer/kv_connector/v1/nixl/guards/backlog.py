# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells a transfer that is slow from one that is stuck.

NIXL says only whether a transfer has ended. So a large one is given more time, and
one that queues behind others to the same peer counts their ends as its own progress.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class _Transfer:
    peer: str
    seconds: float
    started_at: float
    renewed_at: float
    queue_moved_at: float


class Backlog:
    """A worker's unfinished transfers, by request."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._transfers: dict[str, _Transfer] = {}

    def add(self, request_id: str, peer: str, seconds: float) -> None:
        """Take a transfer whose bytes may need so many seconds on a slow link."""
        now = self._clock()
        self._transfers[request_id] = _Transfer(peer, seconds, now, now, now)

    def renew(self, request_id: str) -> None:
        """Note its progress. All that has started by now may be ahead of it."""
        if transfer := self._transfers.get(request_id):
            transfer.renewed_at = self._clock()

    def note_arrival(self, request_id: str) -> None:
        """Its bytes have arrived. That excuses only those behind it, so a stuck
        transfer does not outlive its deadline on a busy link."""
        if arrived := self._transfers.get(request_id):
            now = self._clock()
            for other in self._transfers.values():
                is_behind = arrived.started_at <= other.renewed_at
                if is_behind and other.peer == arrived.peer:
                    other.queue_moved_at = now

    def remove(self, request_id: str) -> None:
        self._transfers.pop(request_id, None)

    def is_overdue(self, request_id: str, last_progress: float, timeout: float) -> bool:
        now, own = self._clock(), self._transfers[request_id]
        excess = now - max(last_progress, own.queue_moved_at) - timeout
        return excess > 0 and all(
            excess > other.seconds
            for other in self._transfers.values()
            if other.peer == own.peer
        )
