"""Runs a command where vLLM works on a CPU and can reach nothing but loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from testbed.setup import provision
from testbed.setup.cache import CACHE, CHECKOUT, ON_0_10, progress

# Holds the path of the vLLM tree under test, inside the sandbox only.
TREE_VARIABLE = "STAGEWISE_TESTBED_TREE"

_INIT = Path(__file__).with_name("namespace_init.py")
OFFLINE = {
    # Nothing reports home or downloads.
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    # Everything talks over loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    # Where the system has libibverbs too, NIXL's own copy crashes Python at exit.
    "UCX_MODULES": "^ib,rdmacm",
    "UCX_NET_DEVICES": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    # Many workers share a few cores.
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
ON_A_CPU = {
    "UCX_TLS": "tcp,self",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    # TORCH_COMPILE_DISABLE would kill the engine on a request for logprobs.
    "TORCHDYNAMO_DISABLE": "1",
}


def _for_the_release():
    if not ON_0_10:
        return {"STAGEWISE_TESTBED_KERNELS": str(provision.kernel_library())}
    return {
        "LD_LIBRARY_PATH": str(provision.fake_libcuda()),
        "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE": "shm",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }


def inherited():
    """This process's variables, less those that would change what is tested."""
    return {
        name: value
        for name, value in os.environ.items()
        # Without bytecode, each vLLM process takes ten seconds longer to start.
        if not name.startswith(("VLLM_", "RAY_", "UCX_", "PYTHON"))
    }


def environment(tree):
    """The variables under which `python` imports the vLLM in `tree`."""
    path = [tree, provision.plugin(), CHECKOUT / "tools"]
    if "STAGEWISE_COVERAGE" in os.environ:
        path += [provision.coverage_package(), CHECKOUT / "testbed/measuring"]
    return {
        **inherited(),
        **OFFLINE,
        **ON_A_CPU,
        **_for_the_release(),
        TREE_VARIABLE: str(tree),
        "PATH": f"{provision.environment() / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "STAGEWISE_CACHE": str(CACHE),
        "VLLM_CACHE_ROOT": str(CACHE / "vllm"),
    }


def with_triton(env, python=sys.executable):
    """Those variables, plus Triton, whose kernels then run as numpy."""
    return env | {
        "PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{provision.triton(python)}",
        "TRITON_INTERPRET": "1",
        # With this, vLLM does not turn Triton off for want of a GPU.
        "CUDA_VISIBLE_DEVICES": "",
    }


def run(command, tree, cwd=CHECKOUT, triton=False, **options):
    """Run `command` against `tree` and return its exit status."""
    provision.source()
    if not ON_0_10:
        # The sandbox could install neither.
        provision.triton()
        provision.fake_gpu_plugin()
    env = with_triton(environment(tree)) if triton else environment(tree)
    return isolated(command, env, cwd, **options)


def isolated(command, env, cwd=CHECKOUT, **options):
    """Run `command` in namespaces of its own, and return its exit status."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    # In a pid namespace, nothing that the command starts outlives it.
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    probe = [*unshare, "true"]
    if shutil.which("unshare") and not subprocess.call(
        probe, stderr=subprocess.DEVNULL
    ):
        command = [*unshare, sys.executable, "-I", _INIT, *command]
        env["STAGEWISE_TESTBED_ISOLATED"] = "1"
    else:
        progress("Cannot create a network namespace; using this machine's loopback.")
    return subprocess.call(command, env=env, cwd=cwd, **options)


if __name__ == "__main__":
    # This stands for `python` in pytest-xdist's workers.
    sys.exit(isolated([sys.executable, *sys.argv[1:]], dict(os.environ)))
