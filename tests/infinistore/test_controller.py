"""The server's command line, as AIBrix's controller writes it for our manifest."""

import json
import subprocess

import yaml

from testbed.setup.cache import CHECKOUT
from testbed.store import guest_files, infinistore

MANIFEST = yaml.safe_load((CHECKOUT / "deploy/kubernetes/kvcache.yaml").read_text())
PARSE = (
    "import json, infinistore.server as server;"
    "print(json.dumps(vars(server.parse_args())))"
)
PORTS = {
    port["name"]: port["targetPort"] for port in MANIFEST["spec"]["service"]["ports"]
}


def arguments():
    annotations = MANIFEST["metadata"]["annotations"]
    link_type = annotations["infinistore.kvcache.orchestration.aibrix.ai/link-type"]
    memory = MANIFEST["spec"]["cache"]["resources"]["limits"]["memory"]
    gib = int(memory.removesuffix("Gi")) * 9 // 10
    return infinistore.controller_arguments(*PORTS.values(), link_type, gib)


def parse(args):
    python = guest_files.server_environment() / "bin/python"
    return subprocess.run([python, "-c", PARSE, *args], capture_output=True, text=True)


def test_the_published_server_rejects_them_so_the_manifest_names_a_later_one():
    assert (
        f"unrecognized arguments: {infinistore.GID_HINT}\n" in parse(arguments()).stderr
    )
    version = MANIFEST["spec"]["cache"]["image"].partition(":v")[2].partition("-")[0]
    assert [*map(int, version.split("."))] >= [0, 2, 42]


def test_it_takes_all_the_others():
    """The servers of the other tests here run with them."""
    run = parse(arg for arg in arguments() if arg != infinistore.GID_HINT)
    parsed = json.loads(run.stdout.splitlines()[-1])
    assert (parsed["service_port"], parsed["manage_port"]) == (12345, 8088)
    assert (parsed["link_type"], parsed["prealloc_size"]) == ("IB", 57)
    # The controller names no card, so the manifest must say which one is used.
    text = (CHECKOUT / "deploy/kubernetes/kvcache.yaml").read_text()
    assert parsed["dev_name"] in text
