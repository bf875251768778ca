"""Writes all that a new vLLM release needs here, apart from its series."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from stagewise.maintain import sdist
from stagewise.series import release_numbers, supported_versions
from testbed.maintain import flags
from testbed.setup import provision, sandbox
from testbed.setup.cache import CHECKOUT, VLLM_VERSION, SetupError, progress

_REQUIREMENTS = CHECKOUT / "requirements"
# The files whose image tags name the newest release.
_TAGGED = ["Dockerfile", "deploy/compose.yaml", "deploy/kubernetes/*.yaml"]


def add():
    versions = supported_versions(CHECKOUT)
    if release_numbers(VLLM_VERSION) < release_numbers(versions[-1]):
        raise SetupError(
            f"vLLM {VLLM_VERSION} is older than the series for {versions[-1]}. Run "
            "`make release VLLM=VERSION` with a newer one."
        )
    older = [version for version in versions if version != VLLM_VERSION]
    _pin_the_source()
    pins = _upstream_pins()
    _pin_the_image(older[-1], pins["nixl"])
    _pin_the_testbed(older, pins)
    suites = CHECKOUT / "tests/upstream"
    if not (suites / VLLM_VERSION).exists():
        shutil.copytree(suites / older[-1], suites / VLLM_VERSION)
    for file in (file for pattern in _TAGGED for file in CHECKOUT.glob(pattern)):
        file.write_text(file.read_text().replace(f":v{older[-1]}", f":v{VLLM_VERSION}"))
    table = CHECKOUT / f"tools/stagewise/check/flags/{VLLM_VERSION}.txt"
    if sandbox.run(["python", "-m", flags.__name__, table], provision.stock_tree()):
        raise SetupError("the testbed cannot run this release, as shown above.")
    progress(f"Done. `git status` shows what vLLM {VLLM_VERSION} has changed here.")


def _pin_the_source():
    pin = CHECKOUT / "patches" / VLLM_VERSION / "upstream.sha256"
    if not pin.exists():
        with tempfile.TemporaryDirectory() as scratch:
            line = sdist.download(VLLM_VERSION, Path(scratch)).pin
        pin.parent.mkdir(exist_ok=True)
        pin.write_text(f"{line}\n")


def _upstream_pins():
    """The versions that the official image is built with, by package."""
    folder = provision.source() / "requirements"
    text = "\n".join(
        (folder / f).read_text() for f in ("cuda.txt", "kv_connectors.txt")
    )
    return dict(re.findall(r"(?m)^([\w-]+) *== *([\w.]+)", text))


def _pin_the_image(before, nixl):
    if not provision.PINS.exists():
        pins = json.loads(provision.PINS.with_name(f"{before}.json").read_text())
        provision.PINS.write_text(json.dumps(pins | {"nixl": nixl}, indent=2) + "\n")


def _pin_the_testbed(older, pins):
    def follow(match):
        name = match[1]
        return f"{name}=={pins.get(re.sub(r'-cu[0-9]+$', '', name), match[2])}"

    file = _REQUIREMENTS / "testbed.in"
    before = file.read_text()
    after = re.sub(r"(?m)^([\w-]+)==(\S+)", follow, before)
    for version in older if after != before else ():
        # With another torch or NIXL, they can no longer share the environment.
        if not (own := _REQUIREMENTS / f"testbed-{version}.txt").exists():
            shutil.copy(_REQUIREMENTS / "testbed.txt", own)
    file.write_text(after)
    provision.lock_testbed()
