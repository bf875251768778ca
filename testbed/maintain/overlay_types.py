"""Type-checks `overlay/` inside the patched source of the release that it is for."""

import subprocess
import sys

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from testbed.setup import provision, trees
from testbed.setup.cache import CACHE, cached

# vLLM's dependencies are not installed here, so their types are unknown.
_OPTIONS = [
    "--config-file=",
    "--strict",
    "--follow-imports=silent",
    "--no-site-packages",
    "--python-version=3.11",
    "--allow-subclassing-any",
    "--allow-untyped-calls",
    "--implicit-reexport",
    "--no-error-summary",
]
_UNKNOWN = "import-not-found", "import-untyped"


def patched_source():
    series = trees.series()

    def build(folder):
        trees.link_tree(provision.source() / "vllm", folder / "vllm")
        applier.apply(Tree.locate(str(folder)), series)

    return cached("typed", [series.digest], build)


def errors(tree):
    """What mypy says of the overlay's modules in a patched tree."""
    patches = trees.series().patches
    files = [path for patch in patches for path in patch.message.items("Overlay")]
    mypy = [sys.executable, "-m", "mypy", f"--cache-dir={CACHE / 'mypy'}", *_OPTIONS]
    result = subprocess.run([*mypy, *files], cwd=tree, capture_output=True, text=True)
    if result.returncode > 1:
        return [result.stdout + result.stderr]
    return [
        f"overlay/{line}"
        for line in result.stdout.splitlines()
        if ": error: " in line
        and ('"vllm' in line or not line.endswith(tuple(f"[{c}]" for c in _UNKNOWN)))
    ]


def check():
    """The text to exit with, or None."""
    return "\n".join(errors(patched_source())) or None
