"""The testbed's platform, less the choices that set it apart from a GPU's.

Workers run vLLM's GPU model runner, and its Triton kernels run in Triton's
interpreter. Attention and the model's layers are still the CPU's kernels.
"""

from typing import Any
from unittest.mock import patch

from stagewise_testbed.cpu import TestbedPlatform


class GpuRunnerPlatform(TestbedPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Keep the GPU's launch sizes. The parent's are for Triton's CPU compiler."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            worker = "stagewise_testbed.gpu_worker.GpuRunnerWorker"
            vllm_config.parallel_config.worker_cls = worker
        # vLLM has chosen this as it would for a GPU, and the parent turns it off.
        is_async = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = is_async

        with patch.object(cls, "is_cuda_alike", lambda _: True):
            vllm_config._resolve_extensible_kv_cache()
        if getattr(vllm_config.kv_transfer_config, "enable_kv_checksum", False):
            from vllm.distributed.kv_transfer.kv_checksum import checksum

            checksum.kv_checksum_platform_supported = lambda: True
