"""Runs NIXL's real LIBFABRIC backend over libfabric's TCP provider, with no EFA."""

import os
import shutil
import subprocess
import sys

from testbed.setup.cache import SetupError, cached
from testbed.setup.system import run

_PACKAGES = ["libfabric=2.6", "libhwloc=2.15"]
# The backend links these, and calls none of them for host memory.
_LIBCUDA = "".join(
    f"int {name}() {{ return 100; }}"
    for name in ("cuCtxSetCurrent", "cuDeviceGetPCIBusId", "cuPointerGetAttributes")
)
# The provider takes no loopback interface.
_NETWORK = (
    "ip link set lo up && ip link add f0 type veth peer name f1 && "
    "ip addr add 10.99.0.1/24 dev f0 && ip link set f0 up && ip link set f1 up"
)


def libraries():
    """A folder with libfabric, and the stand-in for libcuda. Debian's is too old."""

    def build(folder):
        if not shutil.which("micromamba"):
            raise SetupError("micromamba not found. Install it, to fetch libfabric.")
        create = ["create", "-qy", "-p", folder / "env", "-c", "conda-forge"]
        run("micromamba", *create, *_PACKAGES)
        library = folder / "env/lib/libcuda.so.1"
        run("g++", "-xc", "-shared", "-o", library, "-", input=_LIBCUDA.encode())

    inputs = [_LIBCUDA, _PACKAGES]
    return cached("libfabric", inputs, build, "Fetching libfabric") / "env/lib"


def run_python(*args):
    """In a network of its own, where that backend works. Returns the exit status."""
    env = os.environ | {
        "LD_LIBRARY_PATH": str(libraries()),
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "f0",
    }
    script = f'{_NETWORK} && sleep 1.5 && exec "$@"'
    command = ["unshare", "--net", "sh", "-c", script, "sh", sys.executable, *args]
    return subprocess.run(command, env=env).returncode
