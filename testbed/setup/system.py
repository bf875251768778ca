"""Checks for what the testbed needs from the machine."""

import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from testbed.setup.cache import SetupError


def require_programs(**packages):
    """Name the Debian packages of the programs, given as program=package, we lack."""
    missing = {name: p for name, p in packages.items() if not shutil.which(name)}
    if missing:
        raise SetupError(
            f"{', '.join(missing)} not found. On Debian or Ubuntu, run: "
            f"apt-get install {' '.join(missing.values())}"
        )


def require_build_machine():
    cpu = Path("/proc/cpuinfo")
    if (
        platform.machine() != "x86_64"
        or not cpu.exists()
        or "avx2" not in cpu.read_text()
    ):
        raise SetupError("the testbed needs Linux on an x86-64 CPU with AVX2.")
    if sys.version_info < (3, 11):
        raise SetupError(
            "vLLM needs Python 3.11 or newer. Delete .venv and run: "
            "make PYTHON=python3.12"
        )
    require_programs(**{"g++": "g++", "git": "git"})
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SetupError(
            "Python.h not found. On Debian or Ubuntu, run: apt-get install python3-dev"
        )


def run(*command, **options):
    """Run a set-up command whose own output explains a failure."""
    command = [str(word) for word in command]
    options.setdefault("stdout", sys.stderr)
    if status := subprocess.run(command, **options).returncode:
        raise SetupError(f"`{' '.join(command[:4])} ...` exited with {status}.")
