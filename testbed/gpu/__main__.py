"""Tests stagewise on this machine's GPU, and writes a report."""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from stagewise.errors import StagewiseError
from testbed.gpu import bundle
from testbed.setup import provision, sandbox, trees
from testbed.setup.cache import CHECKOUT, SetupError, cached
from testbed.setup.system import run


def _require_gpu() -> None:
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        cause = "this machine has no NVIDIA driver"
    else:
        status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        cause = f"the NVIDIA driver finds no GPU (CUDA status {status})"
    if not count.value:
        raise SetupError(f"{cause}. `make test` runs the tests that need none.")


def _unpacked(file: Path) -> Path:
    """The bundle's packages, with vLLM patched."""
    if not file.is_file():
        raise SetupError(f"there is no {file}. `make gpu-bundle` writes one.")
    if not sys.version.startswith(f"{bundle.PYTHON}."):
        raise SetupError(
            f"the bundle needs Python {bundle.PYTHON}. Name one that has torch: "
            f"make test-gpu BUNDLE={file} PYTHON=python{bundle.PYTHON}"
        )
    series = trees.series()

    def build(folder: Path) -> None:
        run("tar", "-xf", file, "-C", folder, env=os.environ | {"XZ_OPT": "-T0"})
        applier.apply(Tree.locate(str(folder)), series)
        # Otherwise every engine would compile the same modules at the same time.
        subprocess.call([sys.executable, "-m", "compileall", "-qq", "-j0", folder])

    return cached("gpu-site", [file, series.digest], build, "Unpacking the bundle")


def main() -> int | str:
    parser = argparse.ArgumentParser("python -m testbed.gpu", description=__doc__)
    parser.add_argument("--bundle", type=Path, help="from `make gpu-bundle`")
    args, others = parser.parse_known_args()
    try:
        _require_gpu()
        if args.bundle:
            python, path = Path(sys.executable), [_unpacked(args.bundle)]
        else:
            python = provision.environment() / "bin/python"
            path = [trees.patched_tree(), provision.triton()]
    except (SetupError, StagewiseError) as error:
        return f"testbed: error: {error}"
    # The plugin is only importable from here. vLLM finds none of its entry points.
    path += [CHECKOUT, CHECKOUT / "tools", CHECKOUT / "testbed/plugin"]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    with tempfile.TemporaryDirectory() as scratch:
        env = sandbox.inherited() | sandbox.OFFLINE
        env["PYTHONPATH"] = os.pathsep.join(map(str, path))
        env["VLLM_CACHE_ROOT"] = scratch
        env["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # It is not installed.
        return sandbox.isolated([python, "-m", "testbed.gpu.report", *others], env)


sys.exit(main())
