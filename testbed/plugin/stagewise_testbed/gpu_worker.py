"""vLLM's CPU worker, which fakes streams and events, around the GPU model runner."""

import json
import os
import platform
from typing import Any

import torch

from stagewise_testbed import mapped_memory
from vllm.v1.worker.cpu_worker import CPUWorker

_FREE_MEMORY = 64 << 20


class GpuRunnerWorker(CPUWorker):
    def init_device(self) -> None:
        mapped_memory.install()
        super().init_device()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or _FREE_MEMORY

    def extensible_kv_cache_unsupported_reason(self) -> None:
        return None

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        cache = getattr(self.model_runner, "extensible_kv_cache", None)
        self._report(is_extensible=cache is not None)
        if cache is None:
            return times
        # A GPU measures what its warm-up left free. That is less than was reserved,
        # so the connector gets other sizes than were planned.
        return times._replace(num_kv_blocks=cache.capacity_blocks * 3 // 4)

    def _report(self, is_extensible: bool) -> None:
        """Log what runs, for `Engine.workers`."""
        runners = type(self.model_runner).__mro__
        report = {
            "python": platform.python_version(),
            "runners": [f"{each.__module__}.{each.__name__}" for each in runners],
            "scheduler": self.scheduler_config.get_scheduler_cls().__name__,
            "prefix_caching": self.cache_config.enable_prefix_caching,
            "extensible": is_extensible,
            "variables": {k: v for k, v in os.environ.items() if k.startswith("VLLM_")},
        }
        print(f"Testbed worker: {json.dumps(report)}")

    def flip_bit(self, rank: str, block: str) -> None:
        """Damage a block of one worker's last layer. For `/collective_rpc`."""
        if self.rank == int(rank):
            page = self.model_runner.kv_caches[-1][int(block)]
            page.view(torch.uint8)[0, 0, 0] ^= 1
