"""Plugins that let vLLM 0.10.2's CUDA wheel serve on a CPU. They fix nothing in it."""

import functools

_POLL_MICROSECONDS = 10_000


def platform():
    return "stagewise_testbed.cpu.TestbedPlatform"


@functools.cache
def nixl_on_cpu():
    """Have the connector treat the CPU as a GPU, and NIXL's thread sleep when idle."""
    from nixl._api import nixlBind

    from vllm.distributed.kv_transfer.kv_connector.v1 import nixl_connector

    nixl_connector._NIXL_SUPPORTED_XPUS["cpu"] = ("cuda",)
    config = nixlBind.nixlAgentConfig
    nixlBind.nixlAgentConfig = lambda *args: config(
        *args[:5], _POLL_MICROSECONDS, *args[6:]
    )


def inspect_models_in_process():
    """VLLM starts a Python for that only to keep CUDA out of this one."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
