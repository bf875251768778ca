# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A worker's slots of host memory, and the copies between them and the device."""

import ctypes
import itertools
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm.platforms import current_platform
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.kv_offload.base import DevicePointers, TransferResult
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.cpu.platforms.factory import get_device_runtime
from vllm.v1.kv_offload.cpu.rows import TensorRows
from vllm.v1.kv_offload.cpu.worker import SingleDirectionOffloadingHandler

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


def _memory_file() -> int:
    # A Python that was built for an old glibc, as conda's is, lacks os.memfd_create.
    libc, close_on_exec = ctypes.CDLL(None, use_errno=True), 1
    if (fd := libc.memfd_create(b"vllm_aibrix_slots", close_on_exec)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return int(fd)


class HostMemory:
    """Shared with the store's client, by a file that does not need /dev/shm."""

    def __init__(self, pages: Pages, num_slots: int) -> None:
        self._pages, self._runtime = pages, get_device_runtime()
        if not self._runtime.capabilities.cpu_offload:
            raise RuntimeError(
                "The AIBrix connector cannot copy KV from this "
                f"{current_platform.device_type} device. It needs CUDA, ROCm or XPU."
            )
        size = num_slots * pages.slot_bytes
        self.fd = _memory_file()
        os.ftruncate(self.fd, size)
        self._memory = torch.frombuffer(mmap.mmap(self.fd, size), dtype=torch.int8)
        self._pinned = PIN_MEMORY and self._runtime.register_host(
            self._memory.data_ptr(), size
        )
        slots = self._memory.view(num_slots, pages.slot_bytes)
        rows = [slots[:, row.start : row.stop] for row in pages.rows]
        self._handlers = {
            (to_host, blocks_per_chunk): SingleDirectionOffloadingHandler(
                list(map(TensorRows.of, rows)),
                blocks_per_chunk,
                pages.group_data_refs,
                device_to_cpu=to_host,
                engine=self._runtime.create_copy_engine(
                    device_to_cpu=to_host,
                    host_memory_is_pinned=self._pinned,
                    page_sizes=[tensor.page_size_bytes for tensor in pages.tensors],
                ),
            )
            for to_host in (True, False)
            for blocks_per_chunk in set(pages.blocks_per_chunk)
        }
        self._ids = itertools.count()
        self._refused: list[TransferResult] = []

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
        spec = CPULoadStoreSpec(slots)
        handler = self._handlers[to_host, self._pages.blocks_per_chunk[group]]
        if not handler.transfer_async(copy_id, device, spec):
            self._refused.append(TransferResult(copy_id, success=False))
        return copy_id

    def finished(self) -> dict[int, TransferResult]:
        """The copies that have ended since the last call, by their ids."""
        results, self._refused = self._refused, []
        for handler in self._handlers.values():
            results += handler.get_finished()
        return {result.job_id: result for result in results}

    def make_compute_wait(self, copy_ids: set[int]) -> None:
        for handler in self._handlers.values():
            handler.make_compute_wait(copy_ids)

    def wait(self, copy_ids: set[int]) -> None:
        for handler in self._handlers.values():
            handler.wait(copy_ids)

    def close(self) -> None:
        for handler in self._handlers.values():
            handler.shutdown()
        if self._pinned:
            self._runtime.unregister_host(self._memory.data_ptr())
        os.close(self.fd)
