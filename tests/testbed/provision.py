"""Downloads and builds the testbed: vLLM's source, its wheel and its dependencies."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.testbed import kernels
from tests.testbed.cache import CHECKOUT, VLLM_VERSION, SetupError, cached
from tests.testbed.system import require_build_machine, run

_PLUGIN = Path(__file__).with_name("plugin")
_REQUIREMENTS = CHECKOUT / "requirements" / "testbed.txt"
# Its metadata asks for a CUDA 12 twin of nixl-cu13 that is not published.
_NIXL = "nixl==1.5.2"
# aibrix-kvcache asks for these, for parts that the connector does not use. netifaces
# has no wheel.
_UNUSED = ("asyncio", "netifaces", "pyroscope-io", "rocksdict")


def uv(*args, **options):
    run(sys.executable, "-m", "uv", *args, **options)


def source():
    """Upstream's unpacked sdist. Shared, so never write to it."""
    pin = (CHECKOUT / "patches" / VLLM_VERSION / "upstream.sha256").read_text()
    sha256, name = pin.split()

    def build(folder):
        wanted = f"vllm=={VLLM_VERSION}"
        download = ["-m", "unearth", "--no-binary", "--download", folder, wanted]
        run(sys.executable, *download, stdout=subprocess.DEVNULL)
        if hashlib.sha256((folder / name).read_bytes()).hexdigest() != sha256:
            raise SetupError(f"the downloaded {name} does not have the pinned SHA-256.")
        with tarfile.open(folder / name) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder)

    folder = cached("source", [sha256], build, "Downloading vLLM's source")
    return folder / name.removesuffix(".tar.gz")


def environment():
    """A virtual environment with all that vLLM needs, but without vLLM."""

    def build(folder):
        require_build_machine()
        uv("venv", "--quiet", "--allow-existing", "--python", sys.executable, folder)
        install = ["pip", "install", "--no-deps", "--python", folder]
        uv(*install, "--requirement", _REQUIREMENTS, _NIXL)

    inputs = [_REQUIREMENTS, _NIXL, sys.version, sys.base_prefix]
    return cached("env", inputs, build, "Installing vLLM's dependencies (7 GB)")


def site_packages():
    return next(environment().glob("lib/python3*/site-packages"))


def stock_tree():
    """A site-packages folder that holds the official wheel and nothing else."""

    def build(folder):
        install = ["pip", "install", "--no-deps", "--python", environment()]
        uv(*install, "--target", folder, f"vllm=={VLLM_VERSION}")

    return cached("stock", [VLLM_VERSION], build, "Installing the vLLM wheel")


def kernel_library():
    """VLLM's own CPU kernels, which the CUDA wheel lacks."""

    def build(folder):
        require_build_machine()
        kernels.build(source(), site_packages() / "torch", folder)

    torch = next(site_packages().glob("torch-*.dist-info")).name
    inputs = [Path(kernels.__file__), VLLM_VERSION, torch, sys.version]
    folder = cached("kernels", inputs, build, "Compiling vLLM's CPU kernels")
    return folder / kernels.LIBRARY


def plugin():
    """A folder for the import path that holds the CPU platform plugin."""

    def build(folder):
        source = shutil.copytree(_PLUGIN, folder / "source")
        install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
        uv(*install, "--python", sys.executable, "--target", folder, source)
        shutil.rmtree(source)

    inputs = [_PLUGIN / "pyproject.toml", *sorted(_PLUGIN.glob("*/*.py"))]
    return cached("plugin", inputs, build)


def _without(*packages):
    return [f"--no-emit-package={name}" for name in packages]


def lock():
    """Compile `requirements/*.in`."""
    pin = ["pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    folder = CHECKOUT / "requirements"
    dev = ["--universal", "--python-version=3.10", "dev.in", "-o", "dev.txt"]
    uv(*pin, *dev, cwd=folder)
    # With Triton installed, vLLM would choose kernels that need a GPU.
    testbed = ["--universal", "--python-version=3.11", "--no-emit-package=triton"]
    inputs = [source() / "requirements" / "common.txt", "testbed.in"]
    uv(*pin, *testbed, *_without(*_UNUSED), *inputs, "-o", _REQUIREMENTS, cwd=folder)
    store = ["--python-platform=linux", "--python-version=3.12", "store.in"]
    store += _without(*_UNUSED, "triton")
    uv(*pin, *store, "-o", CHECKOUT / "deploy/image/store.txt", cwd=folder)
    server = ["--python-version=3.11", "infinistore-server.in", "--excludes=-"]
    uv(*pin, *server, "-o", "infinistore-server.txt", cwd=folder, input=b"torch")
