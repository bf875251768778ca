# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A worker's slots of host memory, and the copies between them and the device."""

import itertools
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm.platforms import current_platform
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.kv_offload.base import DevicePointers
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.cpu.gpu_worker import SingleDirectionOffloadingHandler
from vllm.v1.kv_offload.cpu.host_register import host_register, host_unregister

from .pages import Pages


class Span(NamedTuple):
    """The device blocks of one group's chunk.

    Attributes:
        pointers: By tensor, then by block.
        skip: The blocks of the chunk before the first of these.

    """

    group: int
    pointers: np.ndarray
    skip: int


class HostMemory:
    """Shared with the store's client, by a file that does not need /dev/shm."""

    def __init__(self, pages: Pages, num_slots: int, blocks_per_chunk: int) -> None:
        self._pages = pages
        size = num_slots * pages.slot_bytes
        self.fd = os.memfd_create("vllm_aibrix_slots")
        os.ftruncate(self.fd, size)
        self._memory = torch.frombuffer(mmap.mmap(self.fd, size), dtype=torch.int8)
        self._pinned = PIN_MEMORY and host_register(self._memory.data_ptr(), size)
        slots = self._memory.view(num_slots, pages.slot_bytes)
        rows = [
            slots[:, offset : offset + tensor.page_size_bytes * blocks_per_chunk]
            for tensor, offset in zip(pages.tensors, pages.offsets)
        ]
        self._handlers = {
            to_host: SingleDirectionOffloadingHandler(
                list(rows),
                blocks_per_chunk,
                pages.group_data_refs,
                gpu_to_cpu=to_host,
                host_memory_is_pinned=self._pinned,
            )
            for to_host in (True, False)
        }
        self._ids = itertools.count()
        self._check_copying()

    def _check_copying(self) -> None:
        group, refs = next(g for g in enumerate(self._pages.group_data_refs) if g[1])
        null = [[self._pages.tensors[r.tensor_idx].tensor.data_ptr()] for r in refs]
        try:
            span = Span(group, np.array(null, dtype=np.uint64), 0)
            self.wait({self.copy([span], [0], to_host=True)})
            works = all(self.finished().values())
        except (RuntimeError, AttributeError, TypeError):
            works = False
        if not works:
            raise RuntimeError(
                "The AIBrix connector cannot copy KV from this "
                f"{current_platform.device_type} device. It needs CUDA, ROCm or XPU."
            )

    def empty_blocks(self, span: Span) -> int:
        """The blocks up to the last null one, which stands for KV that has gone."""
        tensor = self._pages.tensors[
            self._pages.group_data_refs[span.group][0].tensor_idx
        ]
        nulls = np.flatnonzero(span.pointers[0] == tensor.tensor.data_ptr())
        return span.skip + (int(nulls[-1]) + 1 if len(nulls) else 0)

    def copy(self, spans: Sequence[Span], slots: list[int], to_host: bool) -> int:
        """Starts to copy successive spans of one group. Returns an id."""
        pointers = np.concatenate([span.pointers for span in spans], axis=1)
        refs, group = self._pages.group_data_refs, spans[0].group
        sizes = [ref.page_size_bytes for ref in refs[group]]

        def for_group(value: int) -> tuple[int, ...]:
            return tuple(value if i == group else 0 for i in range(len(refs)))

        device = DevicePointers(
            ptrs=pointers.ravel(),
            sizes=np.repeat(np.array(sizes, dtype=np.uint64), pointers.shape[1]),
            group_block_counts=for_group(pointers.shape[1]),
            group_data_ref_counts=tuple(map(len, refs)),
            block_indices=for_group(spans[0].skip),
        )
        copy_id = next(self._ids)
        self._handlers[to_host].transfer_async(copy_id, device, CPULoadStoreSpec(slots))
        return copy_id

    def finished(self) -> dict[int, bool]:
        """Whether each copy that has ended since the last call succeeded."""
        return {
            result.job_id: result.success
            for handler in self._handlers.values()
            for result in handler.get_finished()
        }

    def wait(self, copy_ids: set[int]) -> None:
        for handler in self._handlers.values():
            handler.wait(copy_ids)

    def close(self) -> None:
        for handler in self._handlers.values():
            handler.shutdown()
        if self._pinned:
            host_unregister(self._memory.data_ptr())
        os.close(self.fd)
