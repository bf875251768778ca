"""The GPU runner's worker, plus what vLLM's CPU platform lacks for experts with DP.

That is two collectives, and a kernel that computes only this rank's experts.
"""

from typing import Any

import torch
import torch.distributed as dist

from stagewise_testbed.gpu_worker import GpuRunnerWorker
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


def _all_gatherv(
    self: Any, tensors: Any, dim: int = 0, sizes: list[int] | None = None
) -> Any:
    if isinstance(tensors, list):
        return [_all_gatherv(self, each, dim, sizes) for each in tensors]
    sizes = sizes or [len(tensors)] * self.world_size
    # Gloo gathers only tensors of one shape.
    padded = tensors.new_zeros(max(sizes), *tensors.shape[1:])
    padded[: len(tensors)] = tensors
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=self.cpu_group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes)])


def _reduce_scatterv(
    self: Any, tensor: torch.Tensor, dim: int = 0, sizes: list[int] | None = None
) -> torch.Tensor:
    dist.all_reduce(total := tensor.clone(), group=self.cpu_group)
    shares = total.split(sizes or len(total) // self.world_size)
    return shares[self.rank_in_group].contiguous()


def _apply_experts(
    self: Any,
    output: torch.Tensor,
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    **_: Any,
) -> None:
    output.zero_()
    places = range(len(w1)) if expert_map is None else expert_map.tolist()
    for expert, place in enumerate(places):
        if place >= 0:
            rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
            gate, up = (hidden_states[rows] @ w1[place].T).chunk(2, dim=-1)
            result = (torch.nn.functional.silu(gate) * up) @ w2[place].T
            output.index_add_(0, rows, result * topk_weights[rows, slots, None])


class ExpertWorker(GpuRunnerWorker):
    def init_device(self) -> None:
        CpuCommunicator.all_gatherv = _all_gatherv
        CpuCommunicator.reduce_scatterv = _reduce_scatterv
        CPUUnquantizedExperts.apply = _apply_experts
        CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
        super().init_device()
