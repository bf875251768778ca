"""The real Dockerfile, on a stand-in for the official image: Debian plus the wheel."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT, ON_0_10, SEALED, VLLM_VERSION, cached
from testbed.setup.system import require_programs, run
from tests.packaging.buildah import Buildah

SUITE, PYTHON = "bookworm", "3.11"
SITE = f"/usr/local/lib/python{PYTHON}/dist-packages"
ENTRY_POINT = ["vllm", "serve"]
PINS = json.loads(provision.PINS.read_text())

PROBE = """
import importlib.metadata, json, shutil, sys
import nixl, ray.dashboard.agent, ray.dashboard.optional_deps
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
KVConnectorFactory._registry["NixlConnector"]()
import vllm.v1.engine.core as core
print(json.dumps({
    "digest": core.patch_set_digest(),
    "git": shutil.which("git"),
    **{name: importlib.metadata.version(name) for name in ("nixl", "ray")},
}))
"""
# The engine's Python has no AIBrix, so only the client's can answer.
STORE = """
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix import launch
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix.store_client import settings
env = {"AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND": "infinistore"}
launch.get_launcher(settings.read_settings(env))
print("It starts.")
"""
FOLDER = """
import os
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix import launch, link, metrics
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix.store_client import messages
os.environ["AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND"] = "shfs"
settings, slots = launch.usable_settings(), os.memfd_create("slots")
os.write(slots, b"some" + bytes(4))
group = messages.Group({2: [messages.Part(b"12345678", 0, (4,), (1,))]})
setup = link.Setup(settings, (settings.format,), 0, 4, [group])
store = link.StoreLink(setup, metrics.Tally(), slots)
for op, slot in ("save", 0), ("mark", 0), ("fetch", 1):
    store.call(link.Request(op, [b"a" * 32], 60, slot=slot, draft="a"))
print(os.pread(slots, 4, 4))
"""


def debian():
    def build(folder):
        packages = "--include=python3,python3-pip,ca-certificates,libgomp1"
        run("mmdebstrap", "-q", "--variant=apt", packages, SUITE, folder / "root.tar")

    return cached("debian", [SUITE], build, "Making a Debian root") / "root.tar"


def dependencies():
    """All but what the Dockerfile adds, to be mounted and never copied."""
    lines = provision.REQUIREMENTS.read_text().splitlines()
    added = ("ray=", "nixl", "aibrix", "infinistore", "xxhash")
    wanted = [line for line in lines if not line.startswith(added)]

    def build(folder):
        (folder / "wanted.txt").write_text("\n".join(wanted))
        install = ["pip", "install", "-q", "--no-deps", "-r", folder / "wanted.txt"]
        target = ["--python", sys.executable, "--python-version", PYTHON, "--target"]
        run(sys.executable, "-m", "uv", *install, *target, folder)

    return cached("image-dependencies", wanted, build, "Collecting dependencies")


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    assert os.geteuid() == 0, "buildah needs root here"
    require_programs(buildah="buildah", mmdebstrap="mmdebstrap")
    store = tmp_path_factory.mktemp("images")
    tool = Buildah(store, {"/opt/dependencies": dependencies()})
    yield tool
    tool.clear()
    subprocess.run(["umount", "--quiet", store / "root/overlay"])
    shutil.rmtree(store)


@pytest.fixture(scope="module")
def base(buildah):
    container = buildah.container("scratch")
    buildah.call("add", container, debian(), "/")
    buildah.call("copy", container, provision.stock_tree(), SITE)
    buildah.run(container, "sh", "-c", f"echo /opt/dependencies > {SITE}/mounted.pth")
    return buildah.commit(container, "localhost/base", ENTRY_POINT)


@pytest.fixture(scope="module")
def image(buildah, base):
    buildah.build(CHECKOUT, base, "localhost/patched")
    return "localhost/patched"


def derive(buildah, image, name, script):
    container = buildah.container(image)
    buildah.run(container, "sh", "-ec", script)
    return buildah.commit(container, f"localhost/{name}")


def assert_whole(buildah, image, **versions):
    container, digest = buildah.container(image), trees.series().digest
    probe = json.loads(buildah.run(container, "python3", "-c", PROBE).splitlines()[-1])
    assert probe == {"digest": digest, "git": None, **PINS, **versions}
    assert probe["ray"] in buildah.run(container, "ray", "--version")

    status = json.loads(
        buildah.run(container, "stagewise", "apply", "--status", "--json")
    )
    assert {patch["state"] for patch in status["patches"]} == {"applied"}
    assert json.loads(buildah.run(container, "cat", "/etc/stagewise.json")) == status
    assert status["digest"] == digest
    manifest = "echo 'kind: Pod' | stagewise check -"
    assert "0 error(s)" in buildah.run(container, "sh", "-c", manifest)
    assert buildah.config(image)["Entrypoint"] == ENTRY_POINT


def test_the_image_is_patched_and_has_ray_and_nixl(buildah, image):
    assert_whole(buildah, image)
    assert "AIBRIX" not in str(buildah.config(image)["Env"])
    if not SEALED:
        container = buildah.container(image)
        assert "b'some'" in buildah.run(container, "python3", "-c", FOLDER)
        assert "0 of 1 chunks" in buildah.run(
            container, "sh", "-c", "stagewise store verify ~/.kv_cache_ol/shfs"
        )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_store_target(buildah, base):
    """Debian has no Python 3.12, so one is mounted."""
    target = ["localhost/store", "--target=store", "--layers"]
    result = buildah.build(CHECKOUT, base, *target, check=False)
    if ON_0_10:
        assert result.returncode and "have no store" in result.stderr
        return
    assert result.returncode and "--build-arg STORE_PYTHON=" in result.stderr

    python = provision.standalone_python("3.12")
    buildah.mount(python.parents[1])
    buildah.build(CHECKOUT, base, *target, f"--build-arg=STORE_PYTHON={python}")
    assert_whole(buildah, "localhost/store")
    output = buildah.run(buildah.container("localhost/store"), "python3", "-c", STORE)
    assert "It starts." in output


@pytest.mark.slow
def test_a_base_with_uv_and_its_own_ray_keeps_that_ray(buildah, image):
    """Which is also an upgrade, since this base is an image of ours."""
    own = "2.49.1" if ON_0_10 else "2.60.0"
    script = f"""
        pip install -q --break-system-packages --no-deps uv ray=={own}
        pip uninstall -qy --break-system-packages aiohttp-cors
        rm -r /usr/lib/python3/dist-packages/pip*
    """
    buildah.build(CHECKOUT, derive(buildah, image, "own", script), "localhost/again")
    assert_whole(buildah, "localhost/again", ray=own)


@pytest.mark.parametrize(
    ("edit", "file", "says"),
    [
        (f"s/{VLLM_VERSION}/0.9.2/", "_version.py", "Move to vLLM 0.10.2"),
        ("s/self/x/", "v1/core/sched/scheduler.py", "does not fit"),
    ],
    ids=["unsupported", "conflicting"],
)
def test_another_vllm_fails_the_build(buildah, base, edit, file, says):
    other = derive(buildah, base, "other", f"sed -i {edit} {SITE}/vllm/{file}")
    result = buildah.build(CHECKOUT, other, "localhost/never", check=False)
    assert result.returncode
    assert says in result.stderr


@pytest.mark.slow
def test_a_nightly_takes_the_patches_that_it_is_told(buildah, base):
    edit = f"sed -i s/{VLLM_VERSION}/0.99.0/ {SITE}/vllm/_version.py"
    nightly = derive(buildah, base, "nightly", edit)
    buildah.build(
        CHECKOUT, nightly, "localhost/told", f"--build-arg=VLLM={VLLM_VERSION}"
    )
    record = buildah.run(
        buildah.container("localhost/told"), "cat", "/etc/stagewise.json"
    )
    assert json.loads(record)["digest"] == trees.series().digest


if not SEALED:

    @pytest.mark.slow
    @pytest.mark.timeout(1800)
    @pytest.mark.parametrize(
        ("target", "module"),
        [("dynamo", "dynamo.vllm.main"), ("ray-serve", "ray.serve.llm")],
    )
    def test_a_front_ends_target(buildah, base, target, module):
        # Dynamo replaces these, and the mounted ones cannot be removed.
        pins = provision.REQUIREMENTS.read_text().split()
        moved = [pin for pin in pins if re.match("(pydantic(-core)?|redis)==", pin)]
        own = "pip install -q --break-system-packages --ignore-installed --no-deps"
        base = derive(buildah, base, "writable", " ".join([own, *moved]))
        name = f"localhost/{target}"
        buildah.build(CHECKOUT, base, name, f"--target={target}", "--layers")
        assert_whole(buildah, name)
        buildah.run(buildah.container(name), "python3", "-c", f"import {module}")
