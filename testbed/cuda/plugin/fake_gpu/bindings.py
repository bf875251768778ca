"""`cuda.bindings` has CUDA's runtime linked into it, so no preloading reaches it."""

import ctypes
from typing import Any

from cuda.bindings import runtime

from fake_gpu.launching import cuda


def _copy(*args: Any) -> tuple[runtime.cudaError_t]:
    status = cuda.cudaMemcpyAsync(*(ctypes.c_void_p(int(each)) for each in args))
    return (runtime.cudaError_t(status),)


def install() -> None:
    runtime.cudaMemcpyAsync = _copy
