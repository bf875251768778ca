"""Queues Python functions on the fake CUDA's streams, as if they were kernels."""

import ctypes
import functools
import itertools
import os
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")
cuda = ctypes.CDLL(os.environ["FAKE_CUDA_LIBRARY"])

_queued: dict[int, Callable[[], object]] = {}
_numbers = itertools.count()
# An override lasts as long as its library.
_libraries = functools.cache(lambda space: torch.library.Library(space, "IMPL"))


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _run(number: int) -> None:
    try:
        with torch.inference_mode():
            _queued.pop(number)()
    except Exception:
        traceback.print_exc()
        os._exit(1)


def stream(device: torch.device | None = None) -> ctypes.c_void_p:
    index = torch.cuda.current_device() if device is None else device.index
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(index))


def launch(work: Callable[[], object], device: torch.device | None = None) -> None:
    _queued[number := next(_numbers)] = work
    cuda.fakeLaunch(stream(device), _run, ctypes.c_long(number))


def bytes_at(address: int, size: int) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(address, CPU, size)


def hosted(value: Any) -> Any:
    """An argument as a kernel gets it: a CPU tensor over a CUDA tensor's bytes.

    That tensor does not keep them allocated, so memory that is freed too early shows.
    """
    if type(value) in (list, tuple):
        return type(value)(map(hosted, value))
    if isinstance(value, torch.Tensor) and value.is_cuda:
        storage = value.untyped_storage()
        return torch.empty(0, dtype=value.dtype, device=CPU).set_(
            bytes_at(storage.data_ptr(), storage.nbytes()),
            value.storage_offset(),
            value.shape,
            value.stride(),
        )
    if isinstance(value, torch.Generator):
        return None
    return CPU if isinstance(value, torch.device) else value


def kernel(function: Callable[..., object]) -> Callable[..., None]:
    """Makes a function of CPU tensors into a launch that takes CUDA tensors."""

    @functools.wraps(function)
    def launcher(*args: Any, **kwargs: Any) -> None:
        named = {name: hosted(value) for name, value in kwargs.items()}
        launch(functools.partial(function, *hosted(args), **named))

    return launcher


def override(name: str, function: Callable[..., Any]) -> None:
    """Replace the CUDA kernel of an operator such as `aten::add.Tensor`."""
    space, operator = name.split("::")
    with warnings.catch_warnings(action="ignore"):
        _libraries(space).impl(operator, function, "CUDA", allow_override=True)
