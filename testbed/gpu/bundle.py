"""Packs what `make test-gpu` needs on a Hopper machine that has no network.

The bundle holds stock vLLM. The checkout beside it patches that, so one bundle serves
every commit.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT, VLLM_VERSION, SetupError, cached
from testbed.setup.system import require_programs, run

PYTHON = "3.12"
LIMIT_BYTES = 64 << 20

_PACKAGES = CHECKOUT / "requirements/gpu-bundle.in"
_FATBIN = Path(__file__).with_name("fatbin.py")
# The kernel libraries that are packed, each with the kernels that no trial launches.
_KERNELS = {
    "vllm/_C_stable_libtorch.abi3.so": (
        "fp32_router_gemm|minimax|inkling|[Mm]arlin|machete|muse_spark"
    ),
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so": "FlashAttnFwdSm90.*half_t",
}
# NIXL's libraries that are opened by name. What they link to is packed too.
_NIXL_ROOTS = (
    "nixl_cu13/*.so",
    ".nixl_cu13.mesonpy.libs/plugins/libplugin_UCX.so",
    "nixl_cu13.libs/ucx/libuc[mt]_cuda.so*",
    "nixl_cu13.libs/ucx/libuct_cma.so*",
)
_UNUSED = (
    "bin",
    "mistral_common/data",
    "nixl_cu13.scripts",
    "nixl_ep*",
    "pycountry/locales",
    "supervisor/tests",
    "vllm/third_party/deep_gemm",
    "vllm/third_party/fmha_sm100",
    "vllm/vllm-rs",
    "**/__pycache__",
)


def _linked(roots: list[Path], libraries: list[Path]) -> set[Path]:
    """The roots, and those of the libraries that they need."""
    found, waiting = set(), list(roots)
    while waiting:
        if (library := waiting.pop()) not in found:
            found.add(library)
            table = subprocess.check_output(["readelf", "-d", library], text=True)
            names = re.findall(r"\(NEEDED\).*\[(.*)\]", table)
            waiting += [each for each in libraries if each.name in names]
    return found


def _fill(site: Path) -> None:
    nixl = json.loads(provision.PINS.read_text())["nixl"]
    provision.uv(
        *("pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"),
        *("--python", provision.environment(), f"--python-version={PYTHON}"),
        *("--target", site, "--constraint", provision.REQUIREMENTS),
        *("--requirement", _PACKAGES, f"nixl=={nixl}"),
    )
    trees.link_tree(provision.stock_tree(), site)
    for path in [path for pattern in _UNUSED for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    libraries = [*site.glob("*nixl_cu13*/**/*.so*")]
    roots = [path for pattern in _NIXL_ROOTS for path in site.glob(pattern)]
    kept = _linked(roots, libraries) | {site / name for name in _KERNELS}
    for library in {*libraries, *site.glob("vllm/**/*.so")} - kept:
        library.unlink()
    for name, unused in _KERNELS.items():
        run(provision.environment() / "bin/python", "-P", _FATBIN, site / name, unused)


def _checkout_bytes() -> int:
    names = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT, text=True)
    files = [CHECKOUT / name for name in names.splitlines()]
    return sum(file.stat().st_size for file in files if file.exists())


def build(destination: Path) -> None:
    require_programs(readelf="binutils", xz="xz-utils")

    def pack(folder: Path) -> None:
        _fill(site := folder / "site")
        command = "tar", "--xz", "--sort=name", "-cf", folder / "bundle", "-C", site
        run(*command, ".", env=os.environ | {"XZ_OPT": "-9 -T0"})
        shutil.rmtree(site)

    inputs = [Path(__file__), _FATBIN, _PACKAGES, provision.REQUIREMENTS, VLLM_VERSION]
    bundle = cached("gpu-bundle", inputs, pack, "Packing the bundle") / "bundle"
    total = bundle.stat().st_size + _checkout_bytes()
    sizes = f"{total / 2**20:.1f} MiB with the checkout"
    if total > LIMIT_BYTES:
        raise SetupError(
            f"the bundle takes {sizes}, and the limit is {LIMIT_BYTES >> 20} MiB. "
            f"Leave more out in {__file__}."
        )
    destination.parent.mkdir(exist_ok=True)
    shutil.copyfile(bundle, destination)
    print(f"{destination} is ready. It takes {sizes}.")
