"""Downloads and builds the testbed: vLLM's source, its wheel and its dependencies."""

import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from testbed.setup import kernels
from testbed.setup.cache import CHECKOUT, ON_0_10, VLLM_VERSION, SetupError, cached
from testbed.setup.system import require_build_machine, run

_PLUGIN = CHECKOUT / "testbed" / ("v0_10/plugin" if ON_0_10 else "plugin")
# A sealed release shares the newest one's environment for as long as it can.
REQUIREMENTS = CHECKOUT / "requirements" / f"testbed-{VLLM_VERSION}.txt"
if not REQUIREMENTS.exists():
    REQUIREMENTS = REQUIREMENTS.with_name("testbed.txt")
# NIXL is the image's. The metadata of 1.5.2 asks for a CUDA 12 twin of nixl-cu13 that
# is not published, so it cannot be in the compiled requirements.
PINS = CHECKOUT / "deploy" / "image" / f"{VLLM_VERSION}.json"
# aibrix-kvcache asks for these, for parts that the connector does not use. netifaces
# has no wheel.
_UNUSED = ("asyncio", "netifaces", "pyroscope-io", "rocksdict")
FRONT_ENDS = "dynamo", "ray-serve", "smg"
IMAGE_PYTHON = "3.14"
# These have no wheel for that Python, and only the store's client needs them.
_STORE_ONLY = ("aibrix-kvcache=", "cityhash=", "infinistore=")


def uv(*args, **options):
    run(sys.executable, "-m", "uv", *args, **options)


def source(version=VLLM_VERSION):
    """Upstream's unpacked sdist. Shared, so never write to it."""
    pin = CHECKOUT / "patches" / version / "upstream.sha256"
    if not pin.exists():
        raise SetupError(f"there is no series for vLLM {version} in patches/.")
    sha256, name = pin.read_text().split()

    def build(folder):
        wanted = f"vllm=={version}"
        download = ["-m", "unearth", "--no-binary", "--download", folder, wanted]
        run(sys.executable, *download, stdout=subprocess.DEVNULL)
        if hashlib.sha256((folder / name).read_bytes()).hexdigest() != sha256:
            raise SetupError(f"the downloaded {name} does not have the pinned SHA-256.")
        with tarfile.open(folder / name) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder)

    folder = cached("source", [sha256], build, "Downloading vLLM's source")
    return folder / name.removesuffix(".tar.gz")


def environment(python=sys.executable):
    """A virtual environment with all that vLLM needs, but without vLLM."""
    nixl = f"nixl=={json.loads(PINS.read_text())['nixl']}"
    is_own = python == sys.executable

    def build(folder):
        require_build_machine()
        uv("venv", "--quiet", "--allow-existing", "--python", python, folder)
        lines = REQUIREMENTS.read_text().splitlines()
        wanted = [each for each in lines if is_own or not each.startswith(_STORE_ONLY)]
        install = ["pip", "install", "--quiet", "--no-deps", "--python", folder]
        uv(*install, "--requirement=-", nixl, input="\n".join(wanted).encode())

    inputs = [REQUIREMENTS, nixl, sys.version, sys.base_prefix if is_own else python]
    return cached("env", inputs, build, "Installing vLLM's dependencies (7 GB)")


def standalone_python(version):
    """A Python that lies wholly in the folder above its `bin`."""

    def build(folder):
        if shutil.which("micromamba"):
            prefix = ["--prefix", folder / "conda", "--channel", "conda-forge"]
            run("micromamba", "create", "-qy", *prefix, f"python={version}")
        else:
            uv("python", "install", "--no-bin", "--install-dir", folder, version)

    folder = cached("python", [version], build, f"Getting Python {version}")
    return next(folder.glob(f"*/bin/python{version}")).resolve()


def image_python():
    """The Python of vLLM's official image, in an environment with all it needs."""
    found = shutil.which(f"python{IMAGE_PYTHON}") or standalone_python(IMAGE_PYTHON)
    python = environment(str(found)) / "bin" / "python"
    triton(python)
    return python


def site_packages():
    return next(environment().glob("lib/python3*/site-packages"))


def stock_tree(version=VLLM_VERSION):
    """A site-packages folder that holds the official wheel and nothing else."""

    def build(folder):
        install = ["pip", "install", "--no-deps", "--python", environment()]
        uv(*install, "--target", folder, f"vllm=={version}")

    return cached("stock", [version], build, "Installing the vLLM wheel")


def kernel_library():
    """VLLM's own CPU kernels, which the CUDA wheel lacks."""

    def build(folder):
        require_build_machine()
        kernels.build(source(), site_packages() / "torch", folder)

    torch = next(site_packages().glob("torch-*.dist-info")).name
    inputs = [Path(kernels.__file__), VLLM_VERSION, torch, sys.version]
    folder = cached("kernels", inputs, build, "Compiling vLLM's CPU kernels")
    return folder / kernels.LIBRARY


def fake_libcuda():
    """A folder for the library path, for the NIXL of vLLM 0.10.2's time."""
    code = _PLUGIN / "libcuda.c"

    def build(folder):
        require_build_machine()
        run("g++", "-xc", "-shared", "-fPIC", code, "-o", folder / "libcuda.so.1")

    return cached("libcuda", [code], build)


def plugin(project=_PLUGIN):
    """A folder for the import path that holds a plugin, by default the CPU's."""

    def build(folder):
        source = shutil.copytree(project, folder / "source")
        install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
        uv(*install, "--python", sys.executable, "--target", folder, source)
        shutil.rmtree(source)

    inputs = [project / "pyproject.toml", *sorted(project.rglob("*.py"))]
    return cached("plugin", inputs, build)


def fake_gpu_plugin():
    """The same, with the kernels of the fake CUDA."""
    return plugin(CHECKOUT / "testbed/cuda/plugin")


def _own_environment(name, title):
    """A virtual environment with `requirements/NAME.txt` alone."""
    requirements = CHECKOUT / "requirements" / f"{name}.txt"

    def build(folder):
        uv("venv", "--quiet", "--allow-existing", "--python", sys.executable, folder)
        install = ["pip", "install", "--quiet", "--no-deps", "--python", folder]
        uv(*install, "--requirement", requirements)

    inputs = [requirements, sys.version, sys.base_prefix]
    return cached(name, inputs, build, f"Installing {title}")


def router():
    """The `vllm-router` command."""
    return _own_environment("router", "vllm-router") / "bin/vllm-router"


def kubernetes():
    """A folder with `kube-apiserver` and `etcd`."""
    packages = "kubernetes-server=1.34.3", "etcd"

    def build(folder):
        if not shutil.which("micromamba"):
            raise SetupError("micromamba not found. Install it, to fetch Kubernetes.")
        prefix = ["--prefix", folder / "conda", "--channel", "conda-forge"]
        run("micromamba", "create", "-qy", *prefix, *packages)

    return cached("kubernetes", packages, build, "Fetching Kubernetes") / "conda/bin"


def front_ends():
    """All that the slow tests of front ends and manifests need."""
    return [*map(front_end_packages, FRONT_ENDS), kubernetes()]


def pre_commit_tools():
    """The environment in which upstream runs `ty` and `typos`."""
    return _own_environment("pre-commit", "ty and typos")


def bench_packages():
    """A folder for the end of the import path, with what only `make bench` needs."""
    requirements = CHECKOUT / "requirements" / "bench.txt"

    def build(folder):
        install = ["pip", "install", "--quiet", "--no-deps", "--python", environment()]
        uv(*install, "--target", folder, "--requirement", requirements)

    inputs = [requirements, sys.version]
    return cached("bench", inputs, build, "Installing Mooncake and matplotlib")


def front_end_packages(name):
    """A folder for the import path, with what pip would add or change for one."""
    requirements = CHECKOUT / "requirements" / f"{name}.txt"
    installer = CHECKOUT / "deploy/image/install_front_end.py"

    def build(folder):
        have = {*REQUIREMENTS.read_text().splitlines()}
        wanted = [each for each in requirements.read_text().split() if each not in have]
        install = ["pip", "install", "--quiet", "--no-deps", "--python", environment()]
        uv(*install, "--target", folder, *wanted)
        if name == "dynamo":
            code = f"import install_front_end as i; i.bridge_dynamo(i.Path('{folder}'))"
            run(sys.executable, "-B", "-c", code, cwd=installer.parent)

    inputs = [requirements, REQUIREMENTS, installer, sys.version, sys.base_prefix]
    return cached(name, inputs, build, f"Installing {name}")


def coverage_package():
    """A folder for the import path, with the tools' release of coverage.py."""
    tools = CHECKOUT / "requirements" / "dev.txt"

    def build(folder):
        install = ["pip", "install", "--quiet", "--no-deps", "--python", environment()]
        uv(*install, "--target", folder, "--constraint", tools, "coverage")

    return cached("coverage", [tools], build)


def triton(python=sys.executable):
    """A folder for the import path. In the environment it would change the kernels."""
    requirements = CHECKOUT / "requirements" / "triton.txt"
    ask = [python, "-c", "import sys; print(sys.version)"]
    version = sys.version if python == sys.executable else subprocess.check_output(ask)

    def build(folder):
        install = ["pip", "install", "--quiet", "--no-deps", "--python", python]
        uv(*install, "--target", folder, "--requirement", requirements)

    return cached("triton", [requirements, version], build, "Installing Triton")


def _without(*packages):
    return [f"--no-emit-package={name}" for name in packages]


def _compile(*args, **options):
    pin = ["pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    uv(*pin, *args, cwd=CHECKOUT / "requirements", **options)


def lock_testbed():
    """Compile the testbed's requirements for the release."""
    # With Triton installed, vLLM would choose kernels that need a GPU.
    testbed = ["--universal", "--python-version=3.11", "--no-emit-package=triton"]
    testbed += [source() / "requirements/common.txt", REQUIREMENTS.with_suffix(".in")]
    testbed += ["--exclude-newer=2025-09-20"] if ON_0_10 else _without(*_UNUSED)
    _compile(*testbed, "-o", REQUIREMENTS)


def lock_front_ends():
    """As pip would, each keeps the testbed's versions wherever it allows them."""
    for name in FRONT_ENDS:
        output = shutil.copy(REQUIREMENTS, REQUIREMENTS.with_name(f"{name}.txt"))
        options = ["--python-platform=linux", "--python-version=3.11", f"{name}.in"]
        # Dynamo's planner asks for this, but not on the image's Python.
        _compile(*options, "--excludes=-", "-o", output, input=b"aisimulate")


def lock():
    """Compile those of `requirements/*.in` that go with the release."""
    lock_testbed()
    if ON_0_10:
        return
    lock_front_ends()
    dev = ["--universal", "--python-version=3.10", "dev.in", "../pyproject.toml"]
    _compile(*dev, "-o", "dev.txt")
    for name in ("router", "pre-commit"):
        options = ["--universal", "--python-version=3.11", f"{name}.in"]
        _compile(*options, "-o", f"{name}.txt")
    machine = ["--python-platform=linux", "--python-version=3.12", "gpu-machine.in"]
    _compile(*machine, "-o", "gpu-machine.txt")
    bench = ["--universal", "--python-version=3.11", "bench.in", "-c", REQUIREMENTS]
    _compile(*bench, "-o", "bench.txt")
    store = ["--python-platform=linux", "--python-version=3.12", "store.in"]
    store += _without(*_UNUSED, "triton")
    _compile(*store, "-o", CHECKOUT / "deploy/image/store.txt")
    server = ["--python-version=3.11", "infinistore-server.in", "--excludes=-"]
    _compile(*server, "-o", "infinistore-server.txt", input=b"torch")
