"""The fake CUDA: eight GPUs over host memory, for vLLM's real CUDA code."""

import os
from collections.abc import Mapping
from pathlib import Path

from testbed.setup import provision, sandbox
from testbed.setup.cache import cached
from testbed.setup.system import require_build_machine, run

_HERE = Path(__file__).parent
# vLLM looks for the runtime by this name among the libraries that it has loaded.
_LIBRARY = "libcudart.so.13"
# A fake GPU's memory is the host's, and its Triton kernels are slow.
ENGINE_ARGS = (
    "--gpu-memory-utilization=0.15",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=128",
)


def library() -> Path:
    """One library that is CUDA's runtime, its driver, NVML and NCCL."""
    sources = sorted(_HERE.glob("native/*"))

    def build(folder: Path) -> None:
        require_build_machine()
        nvidia = provision.site_packages() / "nvidia"
        headers = [nvidia / "cu13/include", nvidia / "nccl/include"]
        headers.append(provision.triton() / "triton/backends/nvidia/include")
        run(
            *("g++", "-std=gnu++17", "-O1", "-Wall", "-shared", "-fPIC", "-pthread"),
            *(f"-isystem{path}" for path in headers),
            *(source for source in sources if source.suffix == ".cpp"),
            *("-Wl,-soname,libcuda.so.1", "-o", folder / _LIBRARY),
        )
        (folder / "libcuda.so.1").symlink_to(_LIBRARY)
        (folder / "libnvidia-ml.so.1").symlink_to(_LIBRARY)

    return cached("fake-cuda", sources, build, "Compiling the fake CUDA") / _LIBRARY


def variables() -> dict[str, str]:
    """What any process needs to find the fake GPUs, but for its import path."""
    return {
        "FAKE_CUDA_LIBRARY": str(library()),
        "LD_LIBRARY_PATH": str(library().parent),
        "LD_PRELOAD": str(library()),
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",
        # FlashInfer is not installed.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """The sandbox's variables, for a process that runs on the fake GPUs."""
    path = [env["PYTHONPATH"], provision.fake_gpu_plugin(), provision.triton()]
    return {
        **{name: value for name, value in env.items() if name not in sandbox.ON_A_CPU},
        **variables(),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
    }
