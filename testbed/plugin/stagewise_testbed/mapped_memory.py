"""CUDA's virtual memory calls, played by mmap, for vLLM's extensible KV cache.

As on a GPU, touching an address that is reserved but not mapped kills the process.
"""

import ctypes
import mmap
from typing import Any

import torch

from vllm.utils import extensible_tensor
from vllm.v1.worker import extensible_kv_cache

_NO_ACCESS = 0
_libc = ctypes.CDLL(None, use_errno=True)


def _protect(address: int, size: int, access: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


class Driver:
    def __init__(self) -> None:
        self._ranges: dict[int, mmap.mmap] = {}

    def granularity(self, *_: int) -> int:
        return mmap.PAGESIZE

    def reserve(self, size: int) -> int:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._ranges[address] = memory
        _protect(address, size, _NO_ACCESS)
        return address

    def set_access(self, address: int, size: int, _device: int) -> None:
        _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address: int, size: int) -> None:
        _protect(address, size, _NO_ACCESS)

    def free_reserved(self, address: int, _size: int) -> None:
        self._ranges.pop(address).close()

    def uint8_tensor(self, address: int, size: int, _device: int) -> torch.Tensor:
        memory = (ctypes.c_char * size).from_address(address)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def _nothing(self, *_: Any) -> None:
        """The kernel supplies pages when they are first touched."""

    ensure_context = create = map = release = _nothing


def _tensor(size: int, device: torch.device, **options: Any) -> Any:
    # The class refuses a CPU, but uses no more of a device than its index.
    return extensible_tensor.ExtensibleTensor(size, "cuda:0", **options)


def install() -> None:
    driver = Driver()
    extensible_tensor.get_vmm_driver = lambda: driver
    extensible_kv_cache.ExtensibleTensor = _tensor
    torch.accelerator.current_device_index = lambda: 0
