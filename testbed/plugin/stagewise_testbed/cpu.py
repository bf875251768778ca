"""The CPU platform as upstream runs it on Arm, where there is no Triton either."""

import os
from unittest.mock import patch

import torch

from vllm.platforms.cpu import CpuPlatform

_CONV_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"


class TestbedPlatform(CpuPlatform):
    # vLLM places Ray workers by this resource, which `--num-gpus` merely declares.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls):
        # They are built for AVX2, whatever else this CPU has.
        torch.cpu._is_avx512_bf16_supported = lambda: False
        torch.cpu._is_amx_tile_supported = lambda: False
        torch.ops.load_library(os.environ["STAGEWISE_TESTBED_KERNELS"])

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def discover_numa_topology(cls):
        # Given a topology, all NIXL workers would pin themselves to one core.
        return []

    @classmethod
    def check_and_update_config(cls, vllm_config):
        before = dict(os.environ)
        # On x86 the parent insists on Triton, whichever model runner is used.
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        # With NIXL the parent chooses DS. On a GPU, only a user does.
        if _CONV_LAYOUT not in before:
            os.environ.pop(_CONV_LAYOUT, None)
        if not os.environ.get("STAGEWISE_TESTBED_SPAWN"):
            # Forked workers start twice as fast. CUDA builds of torch refuse a fork
            # even where there is no GPU.
            torch.cuda._is_in_bad_fork = lambda: False
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
