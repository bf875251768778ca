"""Workers for `--worker-cls`."""

import json
import os
import socket

import torch

from stagewise_testbed.failing import FailsOnRequest
from vllm.v1.worker.cpu_worker import CPUWorker


class UnequalMemoryWorker(CPUWorker):
    """Each rank finds a tenth less memory than the one before, as GPUs may."""

    def determine_available_memory(self):
        memory = int(super().determine_available_memory() * 0.9**self.rank)
        print(f"Testbed memory: {memory}")
        return memory


class FailingWorker(FailsOnRequest, CPUWorker):
    pass


class DamagingWorker(CPUWorker):
    def damage(self, group: str, block: str) -> None:
        """Zero a block of one layer, as if it had not come. For `/collective_rpc`."""
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        layers = self.vllm_config.compilation_config.static_forward_context
        for name in groups[int(group)].layer_names[-1:] if self.rank == 0 else ():
            cache = layers[name].kv_cache
            # Of a recurrent layer's two states, the second.
            with torch.inference_mode():
                (cache if torch.is_tensor(cache) else cache[-1])[int(block)] = 0


class StoreReportingWorker(CPUWorker):
    """Logs the store's variables as this worker sees them."""

    def init_device(self):
        values = {k: v for k, v in os.environ.items() if k.startswith("AIBRIX")}
        print(f"Testbed store on {socket.gethostname()}: {json.dumps(values)}")
        super().init_device()
