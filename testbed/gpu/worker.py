"""vLLM's GPU worker, for a GPU and cores that it shares with other workers."""

import inspect
import os

import torch
from torch.fx.passes import split_module

from stagewise_testbed import calm_nixl
from testbed.gpu import ONE_GPU
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker


def _own_memory_info(device: torch.types.Device = None) -> tuple[int, int]:
    """Free and total memory, as if no other process had any."""
    total = torch.cuda.get_device_properties(device).total_memory
    return total - torch.accelerator.memory_reserved(device), total


def _suit_an_older_torch() -> None:
    """The torch of a bundle's machine may lack one option that vLLM compiles with."""
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        split_module.split_module = lambda *args, tuple_return=None, **options: split(
            *args, **options
        )


class SharingWorker(Worker):
    def init_device(self) -> None:
        calm_nixl()
        _suit_an_older_torch()
        # vLLM sizes its cache by how the free memory changes while it starts.
        torch.accelerator.get_memory_info = _own_memory_info
        if os.environ.get(ONE_GPU):
            first = current_platform.device_id_to_physical_device_id(0)
            config = self.parallel_config
            config.assigned_physical_gpu_ids = [first] * config.world_size
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{self.rank}"
            os.environ |= {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
        super().init_device()
