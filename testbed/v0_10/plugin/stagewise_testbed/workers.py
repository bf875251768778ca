"""VLLM's GPU worker and model runner, less their calls to CUDA."""

import json
import os
import socket

import torch

from vllm.v1.worker import gpu_worker
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.gpu_model_runner import GPUModelRunner


def pretend_to_be_on(ordinal):
    """Tell torch's callers, and NIXL through libcuda.c, that memory is on this GPU."""
    os.environ["STAGEWISE_TESTBED_GPU"] = str(ordinal)
    torch.Tensor.get_device = lambda _: ordinal
    torch.cpu.Stream.synchronize = lambda _: None


class Runner(CPUModelRunner):
    _may_reorder_batch = GPUModelRunner._may_reorder_batch
    get_dp_padding = GPUModelRunner.get_dp_padding


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        pretend_to_be_on(self.local_rank)
        self.parallel_config.disable_custom_all_reduce = True
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            "gloo",
        )
        self.model_runner = Runner(self.vllm_config, self.device)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        self.model_runner._dummy_run(16)
        print(f"Testbed reorders at: {self.model_runner.reorder_batch_threshold}")


class UnequalMemoryWorker(Worker):
    """Each rank finds a tenth less memory than the one before, as GPUs may."""

    def determine_available_memory(self):
        return int(super().determine_available_memory() * 0.9**self.rank)

    def initialize_from_config(self, kv_cache_config):
        super().initialize_from_config(kv_cache_config)
        print(f"Testbed tensor blocks: {self.model_runner.kv_caches[0].shape[1]}")


class StoreReportingWorker(Worker):
    def init_device(self):
        super().init_device()
        store = dict(item for item in os.environ.items() if "AIBRIX" in item[0])
        print(f"Testbed store on {socket.gethostname()}: {json.dumps(store)}")
