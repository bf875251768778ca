"""Compiles the CPU kernels in vLLM's sdist, for AVX2 and without oneDNN.

This is the set that upstream's Triton-free model runner uses on Arm.
"""

import os
import re
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

from testbed.setup.cache import SetupError, progress
from testbed.setup.system import run

LIBRARY = "cpu_kernels.so"

# Most of the time goes on torch's headers, so the small files share one unit.
_SMALL_SOURCES = [
    "activation",
    "block_table",
    "cpu_isa",
    "dynamic_4bit_int_moe_cpu",
    "fp8_quant",
    "input_batch",
    "layernorm",
    "mamba_cpu",
    "mla_decode",
    "pos_encoding",
    "sampling_kernels",
    "spec_decode_utils",
    "topk_topp_sampler",
    "utils",
]
# A release need not have them all.
_UNITS = [
    "cpu_attn",
    "small",
    "sgl-kernels/fla",
    "cpu_fused_moe",
    "torch_bindings",
    "topk_topp_exact",
]

# File, pattern, replacement.
_EDITS = [
    # Leave out the oneDNN operators; Python then falls back to torch's own.
    (
        "torch_bindings.cpp",
        r"^#if defined\(__AVX512F__\) \|\| defined\(__AVX2__\)(?= \|\| +\\$)",
        "#if 0",
    ),
    # Keep the samplers that x86 builds take from Triton.
    ("torch_bindings.cpp", r"^#if !defined\(__x86_64__\) && .*_M_X64\)$", "#if 1"),
    # Instantiate attention for the test models' head sizes only.
    ("generate_cpu_attn_dispatch.py", r"(?<=^HEAD_DIMS_32 = ).*", "[32, 64, 128]"),
    ("generate_cpu_attn_dispatch.py", r"(?<=^HEAD_DIMS_16 = ).*", "[]"),
]


def build(source, torch, folder):
    """Build `folder / LIBRARY` from the sdist at `source`."""
    csrc = shutil.copytree(source / "csrc", folder / "csrc")
    cpu = csrc / "cpu"
    for name, pattern, replacement in _EDITS:
        text, count = re.subn(
            pattern, replacement, (cpu / name).read_text(), flags=re.M
        )
        if not count:
            raise SetupError(f"csrc/cpu/{name} has changed; update {__file__}.")
        (cpu / name).write_text(text)
    run(sys.executable, cpu / "generate_cpu_attn_dispatch.py")
    includes = (f'#include "{name}.cpp"\n' for name in _SMALL_SOURCES)
    (cpu / "small.cpp").write_text("".join(includes))

    macros = ["VLLM_CPU_EXTENSION", "VLLM_STANDALONE_CPU_MRV2", "VLLM_NUMA_DISABLED"]
    headers = [
        csrc,
        cpu,
        torch / "include",
        torch / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    compiler = [
        *("g++", "-std=gnu++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"),
        *(f"-D{macro}" for macro in [*macros, "TORCH_EXTENSION_NAME=_C"]),
        *(f"-I{path}" for path in headers),
    ]
    precompiled = csrc / "torch_all.h"
    precompiled.write_text("#include <torch/all.h>\n")
    run(*compiler, "-x", "c++-header", precompiled)

    def compile_unit(name):
        unit = cpu / name
        run(*compiler, "-include", precompiled, "-c", f"{unit}.cpp", "-o", f"{unit}.o")
        progress(f"  compiled {name}.cpp")
        return f"{unit}.o"

    units = [name for name in _UNITS if (cpu / f"{name}.cpp").exists()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, units))
    libraries = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
    run(
        "g++", "-shared", "-s", "-fopenmp", *objects, *libraries, "-o", folder / LIBRARY
    )
    shutil.rmtree(csrc)
