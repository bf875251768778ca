# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps the end of a push off the status board while an early write is in flight.

A consumer that sees an end may give its blocks to another request.
"""

import threading

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.status_board import (
    ENDS,
    StatusBoard,
)


class EndGate:
    """Stands in front of a board. Thread-safe."""

    def __init__(self, board: StatusBoard) -> None:
        self._board, self._lock = board, threading.Lock()
        # For each key that is shut, the first end that has been posted since.
        self._shut: dict[str, int | None] = {}

    @property
    def address(self) -> int | None:
        return self._board.address

    def post(self, key: str, state: int) -> None:
        with self._lock:
            if key in self._shut and state in ENDS:
                self._shut[key] = self._shut[key] or state
            else:
                self._board.post(key, state)

    def shut(self, key: str) -> None:
        with self._lock:
            self._shut[key] = None

    def open(self, key: str) -> None:
        with self._lock:
            if end := self._shut.pop(key):
                self._board.post(key, end)
