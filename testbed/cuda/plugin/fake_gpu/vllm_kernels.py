"""Plain torch for those of vLLM's kernels that the test models call."""

import ctypes
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fake_gpu.launching import CPU, bytes_at, cuda, kernel, override, stream
from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
from vllm.platforms import current_platform
from vllm.v1.attention.backends import flash_attn, triton_attn
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker import gpu_worker


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
    out.copy_(functional.rms_norm(x, x.shape[-1:], weight, epsilon))


def fused_add_rms_norm(x: Tensor, rest: Tensor, weight: Tensor, epsilon: float) -> None:
    rest += x
    rms_norm(x, rest, weight, epsilon)


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    width = out.shape[-1]
    torch.mul(functional.silu(x[..., :width]), x[..., width:], out=out)


def rotary_embedding(
    positions: Tensor, q: Tensor, k: Tensor, size: int, table: Tensor, *style: Any
) -> None:
    assert style[0], "only the NeoX style has a stand-in"
    angles = torch.complex(*table[positions.flatten(), None].float().chunk(2, -1))
    for x in q, k:
        rotated = x.view(len(angles), -1, size)[..., : table.shape[1]]
        turned = torch.complex(*rotated.float().chunk(2, -1)) * angles
        rotated.copy_(torch.cat([turned.real, turned.imag], -1))


def vocab_parallel_embedding(
    out: Tensor, ids: Tensor, weight: Tensor, first: int, end: int, *_: Any
) -> None:
    is_here = (first <= ids) & (ids < end)
    out.zero_()
    out[is_here] = weight[ids[is_here] - first]


def reshape_and_cache_flash(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *form: Any
) -> None:
    assert not form[0].startswith("fp8"), "FP8 has no stand-in"
    (rows,) = (slots >= 0).nonzero(as_tuple=True)
    places = slots[rows] // keys.shape[1], slots[rows] % keys.shape[1]
    keys[places], values[places] = k[rows], v[rows]


@kernel
def _attend(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    window_size: Any = None,
    **_: Any,
) -> None:
    """Causal attention over pages, for which the interpreter would take minutes."""
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    for (first, end), length, blocks in zip(spans, seqused_k.tolist(), block_table):
        used = blocks[: -(-length // k.shape[1])]
        keys, values = (x[used].flatten(0, 1)[:length].movedim(0, 1) for x in (k, v))
        age = torch.arange(length + first - end, length)[:, None] - torch.arange(length)
        oldest = window_size[0] if window_size and window_size[0] >= 0 else length
        out[first:end] = functional.scaled_dot_product_attention(
            q[first:end].movedim(0, 1),
            keys,
            values,
            (age >= 0) & (age <= oldest),
            scale=softmax_scale,
            enable_gqa=True,
        ).movedim(0, 1)


def _barrier(group: CustomAllreduce) -> None:
    """Each rank counts in its own signal buffer, which the others have mapped."""
    group.barriers = getattr(group, "barriers", 0) + 1
    flags = [ctypes.c_uint64(address) for address in group.meta_ptrs]
    count = ctypes.c_uint64(group.barriers)
    cuda.cuStreamWriteValue64_v2(stream(), flags[group.rank], count, 0)
    for flag in flags:
        cuda.cuStreamWaitValue64_v2(stream(), flag, count, 0)


def _all_reduce(
    group: CustomAllreduce, x: Tensor, out: Tensor, *_: Any, **__: Any
) -> None:
    """Through the buffers that the ranks have shared, as the real kernel does."""
    parts = [
        torch.empty(0, dtype=x.dtype, device=CPU).set_(bytes_at(address, x.nbytes))
        for address in group.buffer_ptrs
    ]
    kernel(Tensor.copy_)(parts[group.rank], x.flatten())
    _barrier(group)
    kernel(lambda to: to.copy_(torch.stack(parts).sum(0).view(to.shape)))(out)
    _barrier(group)


def install() -> None:
    for function in (
        fused_add_rms_norm,
        rms_norm,
        rotary_embedding,
        silu_and_mul,
        vocab_parallel_embedding,
    ):
        override(f"_C::{function.__name__}", kernel(function))
    override("_C_cache_ops::reshape_and_cache_flash", kernel(reshape_and_cache_flash))
    triton_attn.unified_attention = flash_attn.flash_attn_varlen_func = _attend
    flash_attn.get_scheduler_metadata = lambda *_, **__: None
    CustomAllreduce._all_reduce_chunk = _all_reduce
    # These need kernels in their compiled form.
    type(current_platform).is_arch_support_pdl = classmethod(lambda _: False)
    gpu_worker.warmup_kernels = lambda *_: None
    topk_topp_triton.apply_top_k_top_p_triton = (
        topk_topp_sampler.apply_top_k_top_p_pytorch
    )
