"""vLLM plugins that let the CUDA wheel serve on a CPU. They fix nothing in vLLM."""

import functools
import importlib.metadata
import os
import sys

_POLL_MICROSECONDS = 10_000


def _has_cuda():
    return "FAKE_CUDA_LIBRARY" in os.environ


def platform():
    if _has_cuda():
        return None
    if os.environ.get("STAGEWISE_TESTBED_RUNNER") == "gpu":
        return "stagewise_testbed.gpu_runner.GpuRunnerPlatform"
    return "stagewise_testbed.cpu.TestbedPlatform"


def copy_engine():
    """Fake CUDA's copies, in engines that offload."""
    if os.environ.get("STAGEWISE_TESTBED_COPY_ENGINE") and not _has_cuda():
        fake_copies()


def meddle_with_legs():
    """Faults of a router, inside a front end whose legs no proxy can reach."""
    if file := os.environ.get("STAGEWISE_TESTBED_LEG_FAULT"):
        from stagewise_testbed.legs import install

        install(file)


def fake_copies():
    """Replace the copies of this release's device-to-host handler."""
    if importlib.metadata.version("vllm").startswith("0.35."):
        from stagewise_testbed.fake_cuda_0_35 import install
    else:
        from stagewise_testbed.fake_cuda import install
    install()


@functools.cache
def calm_nixl():
    """Let NIXL's progress thread sleep between polls, not spin on a whole core."""
    from vllm.distributed.nixl_utils import NixlWrapper

    native = sys.modules[NixlWrapper.__module__].nixlBind
    agent_class = native.nixlAgent

    def create_agent(name, config):
        config.pthrDelay = _POLL_MICROSECONDS
        return agent_class(name, config)

    native.nixlAgent = create_agent
