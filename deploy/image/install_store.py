"""The `store` target's step: make the environment of the store's client."""

import ctypes.util
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from install import RECORD, installer, run

REQUIREMENTS = Path(__file__).with_name("store.txt")
PIP = "pip==26.3.1"
# What the connector's client process imports.
CHECK = "import blake3, msgspec, xxhash, aibrix_kvcache.l2.connectors.infinistore"


def add_system_packages(python: str) -> None:
    """Install Python 3.12 and the RDMA libraries, where the base lacks them."""
    packages = [] if shutil.which(python) else ["python3.12"]
    if not ctypes.util.find_library("ibverbs"):
        packages += ["libibverbs1", "ibverbs-providers"]
    if not packages:
        return
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    install = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages]
    if (
        not shutil.which("apt-get")
        or subprocess.call(["apt-get", "update", "-qq"])
        or subprocess.call(install)
        or not shutil.which(python)
    ):
        sys.exit(
            f"stagewise: error: cannot install {', '.join(packages)} with apt. Add "
            "them to the base image, and name its Python 3.12 with --build-arg "
            "STORE_PYTHON=..."
        )
    shutil.rmtree("/var/lib/apt/lists", ignore_errors=True)


def main(python: str) -> None:
    """Fail, and with that fail the build, unless the client can start."""
    patched = json.loads(RECORD.read_text())
    if "aibrix-connector" not in (patch["name"] for patch in patched["patches"]):
        sys.exit(
            f"stagewise: error: the patches for vLLM {patched['series']} have no "
            "store. Build on the default base image, or leave out --target store."
        )
    add_system_packages(python)
    version = subprocess.check_output([python, "--version"], text=True).strip()
    if not version.startswith("Python 3.12."):
        sys.exit(f"stagewise: error: STORE_PYTHON is {version}. Name a Python 3.12.")
    client = Path(os.environ["VLLM_AIBRIX_PYTHON"])
    run(python, "-m", "venv", "--clear", "--without-pip", client.parents[1])
    wheels = ["--no-deps", "--only-binary=:all:", "--requirement"]
    if importlib.util.find_spec("pip"):
        # The base's own pip may be too old to run under Python 3.12.
        site = client.parents[1] / "lib/python3.12/site-packages"
        run(*installer(sys.executable), "--target", site, PIP)
    run(*installer(str(client)), *wheels, REQUIREMENTS)
    run(client, "-c", CHECK)


if __name__ == "__main__":
    main(sys.argv[1])
