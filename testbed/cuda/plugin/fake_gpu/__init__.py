"""A vLLM plugin that gives the fake CUDA its kernels. It fixes nothing in vLLM."""

import functools


@functools.cache
def install() -> None:
    from fake_gpu import aten, bindings, triton_kernels, vllm_kernels

    aten.install()
    bindings.install()
    triton_kernels.install()
    vllm_kernels.install()
