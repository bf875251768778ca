"""Runs the bundle on the fake CUDA, in a fresh environment like that of its machine."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from testbed import cuda
from testbed.gpu import bundle
from testbed.setup import provision
from testbed.setup.cache import CHECKOUT, cached

_REQUIREMENTS = CHECKOUT / "requirements/gpu-machine.txt"
_ARGS = (
    # The other trials need kernels for which the fake has no stand-in.
    *("--only", "pull", "push", "mtp", "store", "float32-tcp"),
    *("--lengths", "33", "130", "--seconds", "3000"),
    *("--output", str(CHECKOUT / "dist/gpu-rehearsal")),
    *(f"--engine-arg={arg}" for arg in ("--enforce-eager", *cuda.ENGINE_ARGS)),
)


def _python() -> Path:
    def build(folder: Path) -> None:
        base = provision.standalone_python(bundle.PYTHON)
        provision.uv("venv", "--quiet", "--allow-existing", "--python", base, folder)
        install = "pip", "install", "--quiet", "--no-deps", "--python", folder
        provision.uv(*install, "--requirement", _REQUIREMENTS)

    title = "Installing what a GPU's machine has"
    return cached("gpu-machine", [_REQUIREMENTS], build, title) / "bin/python"


def run(file: Path, args: Sequence[str]) -> int:
    """`args` are those of `make test-gpu`, and override the rehearsal's own."""
    path = os.pathsep.join(map(str, [provision.fake_gpu_plugin(), CHECKOUT / "tools"]))
    command = [_python(), "-m", "testbed.gpu", "--bundle", file, *_ARGS, *args]
    env = os.environ | cuda.variables() | {"PYTHONPATH": path}
    return subprocess.call(command, env=env, cwd=CHECKOUT)
