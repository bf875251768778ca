# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps blocks out of the pool while an abandoned transfer may still write to them.

NIXL cannot cancel a transfer: one to a frozen peer resumes when the peer does, even
if its handle was released. The request need not wait for that, but its blocks must.
"""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import KVCacheBlock


class QuarantineRequests:
    """A worker's side: what it has yet to tell the scheduler."""

    def __init__(self) -> None:
        self._changes: Counter[str] = Counter()

    def hold(self, request_id: str) -> None:
        """Call this no later than the receive is reported as finished."""
        self._changes[request_id] += 1

    def release(self, request_id: str) -> None:
        self._changes[request_id] -= 1

    def take(self) -> Counter[str]:
        changes, self._changes = self._changes, Counter()
        return changes


class BlockQuarantine:
    """The scheduler's side: an extra reference on those requests' blocks."""

    def __init__(self, manager: "KVCacheManager") -> None:
        self._manager = manager
        self._workers: dict[str, int] = {}
        self._blocks: dict[str, list[KVCacheBlock]] = {}

    def __bool__(self) -> bool:
        return bool(self._workers)

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self._blocks.values()))

    def update(self, changes: Mapping[str, int]) -> None:
        """Take the change in how many workers hold each request's blocks."""
        pool = self._manager.block_pool
        for request_id, change in changes.items():
            workers = self._workers.pop(request_id, 0) + change
            if workers <= 0:
                pool.free_blocks(self._blocks.pop(request_id, ()))
                continue
            self._workers[request_id] = workers
            if request_id not in self._blocks:
                self._blocks[request_id] = [
                    block
                    for group in self._manager.get_blocks(request_id).blocks
                    for block in group
                    if block.block_hash is None and not block.is_null
                ]
                pool.touch(self._blocks[request_id])
