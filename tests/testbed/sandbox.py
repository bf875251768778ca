"""Runs a command where vLLM works on a CPU and can reach nothing but loopback."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

from tests.testbed import provision
from tests.testbed.cache import CACHE, CHECKOUT, progress

# Holds the path of the vLLM tree under test, inside the sandbox only.
TREE_VARIABLE = "STAGEWISE_TESTBED_TREE"

_SETTINGS = {
    # Nothing reports home or downloads.
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    # Everything talks over loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    # Many workers share a few cores.
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    # TORCH_COMPILE_DISABLE would kill the engine on a request for logprobs.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
    "PYTHONUNBUFFERED": "1",
}


def environment(tree):
    """The variables under which `python` imports the vLLM in `tree`."""
    path = [tree, provision.plugin(), CHECKOUT / "tools"]
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Without bytecode, each vLLM process takes ten seconds longer to start.
        if not name.startswith(("VLLM_", "RAY_", "UCX_", "PYTHON"))
    }
    return {
        **inherited,
        **_SETTINGS,
        TREE_VARIABLE: str(tree),
        "PATH": f"{provision.environment() / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "STAGEWISE_CACHE": str(CACHE),
        "STAGEWISE_TESTBED_KERNELS": str(provision.kernel_library()),
        "VLLM_CACHE_ROOT": str(CACHE / "vllm"),
    }


def run(command, tree):
    """Run `command` against `tree` and return its exit status."""
    provision.source()
    env = environment(tree)
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    # In a pid namespace, nothing that the command starts outlives it.
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    probe = [*unshare, "true"]
    if shutil.which("unshare") and not subprocess.call(
        probe, stderr=subprocess.DEVNULL
    ):
        command = [*unshare, sys.executable, "-m", __name__, *command]
    else:
        progress("Cannot create a network namespace; using this machine's loopback.")
    return subprocess.call(command, env=env, cwd=CHECKOUT)


def _init(command):
    """Be the namespace's first process: raise loopback, run, reap orphans."""
    set_interface_flags, up = 0x8914, 0x1
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_interface_flags, struct.pack("16sH22x", b"lo", up))
    child = os.posix_spawnp(command[0], command, os.environ)
    while True:
        try:
            pid, status = os.wait()
        except KeyboardInterrupt:
            continue  # The command has had the same signal.
        if pid == child:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(_init(sys.argv[1:]))
