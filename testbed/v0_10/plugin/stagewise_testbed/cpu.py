"""A platform of plain torch. vLLM's own CPU platform has no Ray, MLA or KV groups."""

import torch

from vllm.platforms.interface import Platform, PlatformEnum

_BACKENDS = {"FLASHINFER_VLLM_V1": "BlockMajor", "TRITON_ATTN_VLLM_V1": "TokenMajor"}


class TestbedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    dist_backend = "gloo"
    # vLLM places Ray workers by this resource, which `--num-gpus` merely declares.
    ray_device_key = "GPU"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "stagewise_testbed.workers.Worker"
        if vllm_config.model_config:
            vllm_config.model_config.disable_cascade_attn = True
        vllm_config.cache_config.block_size = vllm_config.cache_config.block_size or 16

    @classmethod
    def get_attn_backend_cls(cls, selected, head, dtype, kv, block, v1, use_mla, sink):
        name = _BACKENDS.get(selected and selected.name, "Paged")
        return f"stagewise_testbed.attention.{'Latent' if use_mla else name}Backend"

    @classmethod
    def get_device_communicator_cls(cls):
        module = "vllm.distributed.device_communicators.cpu_communicator"
        return f"{module}.CpuCommunicator"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def inference_mode(cls):
        return torch.no_grad()

    @classmethod
    def is_async_output_supported(cls, enforce_eager):
        return False

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def supports_v1(cls, model_config):
        return True

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True
