# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Names what the bytes of a layer's cache mean, beyond their shape and dtype.

Two engines may exchange a layer's KV only if these names are equal. A name holds the
backend, the vendor and the GPU generation, because any of them can choose another
cache writer or give it other arguments. For example, Hopper keeps an FP8 indexer's
scale as a float, and Blackwell as four UE8M0 bytes.

Those are left out only where the engines call one writer with the same arguments, or
where the writers have been run side by side and store the same bytes.
"""

from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.layouts.row_backends import is_row_backend
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheSpec,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
)

PLAIN = "plain values"
# DeepSeek V3.2's FP8 row, which holds its own scales.
_DS_MLA_ROW_BYTES = 656
# Each of these calls the same writers on every AMD GPU. Switches choose among them.
_ROCM_BACKENDS = ("ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "ROCM_ATTN")


def stores_rows(backend: str, spec: AttentionSpec) -> bool:
    """Whether a page is one row for each token, from a writer that backends share."""
    is_listed = is_row_backend(backend, current_platform.is_cuda())
    if not is_listed or spec.num_head_slots is not None:
        return False
    if isinstance(spec, MLAAttentionSpec) and spec.cache_dtype_str == "fp8_ds_mla":
        return bool(spec.state_content_size_bytes == _DS_MLA_ROW_BYTES)
    return spec.state_content_bytes is None and spec.kv_quant_mode in (
        KVQuantMode.NONE,
        KVQuantMode.FP8_PER_TENSOR,
    )


def _hardware() -> str:
    if current_platform.is_cpu():
        return "cpu"
    capability = current_platform.get_device_capability()
    if capability and current_platform.is_cuda():
        return f"cuda sm{capability.major}x"
    return (
        f"{current_platform.device_name} {capability and capability.as_version_str()}"
    )


def _fp8(backend: str, cache_dtype: str) -> str:
    if cache_dtype != "fp8_e5m2":
        return str(current_platform.fp8_dtype())
    # Whatever is asked for, Triton's writer stores the platform's e4m3.
    if backend == "TRITON_ATTN":
        return str(current_platform.fp8_dtype())
    return f"e5m2 as {backend} stores it"


def _rocm_order(layer: Any, backend: str) -> str:
    if backend == "ROCM_ATTN":
        return "interleaved" if layer.impl._use_interleaved_v_cache else "plain"
    if backend == "ROCM_AITER_UNIFIED_ATTN":
        return "shuffled" if layer.impl._use_shuffle_kv else "plain"
    return "shuffled" if envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT else "plain"


def value_format(layer: Any, spec: KVCacheSpec) -> str:
    """`layer` is the module that owns the cache, or None if that is not known."""
    if isinstance(spec, MambaSpec):
        # CUDA and ROCm run the same Triton kernels. The CPU's transpose a state.
        return f"a state of {spec.dtypes} on {current_platform.device_type}"
    backend = layer.get_attn_backend().get_name() if layer else ""
    cache_dtype = str(getattr(layer, "kv_cache_dtype", "auto"))
    if not isinstance(spec, AttentionSpec):
        return f"{type(spec).__name__} on {_hardware()}"
    is_quantized = spec.kv_quant_mode != KVQuantMode.NONE
    # XPU has a writer of its own under the name of the shared one.
    if stores_rows(backend, spec) and not current_platform.is_xpu():
        return _fp8(backend, cache_dtype) if is_quantized else PLAIN
    if backend == "TRITON_ATTN":
        return f"{spec.kv_quant_mode.name} of {_fp8(backend, cache_dtype)}"
    kind = cache_dtype if is_quantized else "values"
    if backend in _ROCM_BACKENDS:
        kind = f"{kind} in {backend}'s {_rocm_order(layer, backend)} order"
        if not is_quantized:
            return kind
    return f"{kind} as stored on {_hardware()}"
