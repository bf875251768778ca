# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps blocks out of the pool while an abandoned transfer may still write to them.

NIXL cannot cancel a transfer: one to a frozen peer resumes when the peer does, even
if its handle was released. The request need not wait for that, but its blocks must.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import KVCacheBlock


@dataclass
class QuarantineChanges(KVConnectorWorkerMetadata):
    """By request, the change in the number of workers that may still be written to.

    A worker must add itself no later than it reports the receive as finished.
    """

    by_request: dict[str, int] = field(default_factory=dict)

    def add(self, request_id: str, change: int) -> None:
        self.by_request[request_id] = self.by_request.get(request_id, 0) + change

    def aggregate(self, other: "QuarantineChanges") -> "QuarantineChanges":
        for request_id, change in other.by_request.items():
            self.add(request_id, change)
        return self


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

    def update(self, changes: QuarantineChanges) -> None:
        pool = self._manager.block_pool
        for request_id, change in changes.by_request.items():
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
