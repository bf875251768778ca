# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps blocks out of the pool while an abandoned transfer may still use them.

NIXL cannot cancel a transfer: one to a frozen peer resumes when the peer does, even
if its handle was released. The request need not wait for that, but its blocks must.

Most holds end within moments. One is *stuck* when its peer has had time to end it.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import KVCacheBlock


class QuarantineRequests:
    """A worker's side: what it has yet to tell the scheduler."""

    def __init__(self) -> None:
        self._changes: Counter[str] = Counter()
        self._stuck: dict[str, str] = {}

    def hold(self, request_id: str) -> None:
        """Call this no later than the receive is reported as finished."""
        self._changes[request_id] += 1

    def mark_stuck(self, request_id: str, address: str) -> None:
        """Say that a hold may last, and the `host:port` of the peer that it is for."""
        self._stuck[request_id] = address

    def release(self, request_id: str) -> None:
        self._changes[request_id] -= 1

    def take(self) -> Counter[str]:
        changes, self._changes = self._changes, Counter()
        return changes

    def take_stuck(self) -> dict[str, str]:
        stuck, self._stuck = self._stuck, {}
        return stuck


class BlockQuarantine:
    """The scheduler's side: an extra reference on those requests' blocks.

    Attributes:
        sources: The requests whose blocks are read from, and not written to.
        stuck: The peer's address for each request whose hold is stuck.
        num_stuck_blocks: How many blocks those requests have.

    """

    def __init__(self, manager: "KVCacheManager") -> None:
        self._manager = manager
        self._workers: dict[str, int] = {}
        self._blocks: dict[str, list[KVCacheBlock]] = {}
        self.sources: Container[str] = ()
        self.stuck: dict[str, str] = {}
        self.num_stuck_blocks = 0

    def __bool__(self) -> bool:
        return bool(self._workers)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._workers

    @property
    def is_settled(self) -> bool:
        """Whether no hold is likely to end soon."""
        return len(self._workers) == len(self.stuck)

    @property
    def stuck_addresses(self) -> set[str]:
        return set(self.stuck.values())

    @property
    def num_blocks(self) -> int:
        return self._count(self._blocks)

    def update(
        self, changes: Mapping[str, int], stuck: Mapping[str, str] | None = None
    ) -> None:
        """Take the change in how many workers hold each request's blocks."""
        pool = self._manager.block_pool
        for request_id, change in changes.items():
            workers = self._workers.pop(request_id, 0) + change
            if workers <= 0:
                pool.free_blocks(self._blocks.pop(request_id, ()))
                continue
            self._workers[request_id] = workers
            if request_id not in self._blocks:
                # A load writes to no block that the prefix cache has.
                is_source = request_id in self.sources
                self._blocks[request_id] = [
                    block
                    for group in self._manager.get_blocks(request_id).blocks
                    for block in group
                    if (is_source or block.block_hash is None) and not block.is_null
                ]
                pool.touch(self._blocks[request_id])
        # A new dict, because the side channel's thread reads it.
        self.stuck = {
            request_id: address
            for request_id, address in {**self.stuck, **(stuck or {})}.items()
            if request_id in self._workers
        }
        self.num_stuck_blocks = self._count(self.stuck)

    def _count(self, request_ids: Iterable[str]) -> int:
        return len({b.block_id for each in request_ids for b in self._blocks[each]})
