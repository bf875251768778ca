"""Stock and patched vLLM trees, side by side."""

import os
import shutil
import sys
import tempfile

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from stagewise.series import load_series
from testbed.setup import provision
from testbed.setup.cache import CHECKOUT, VLLM_VERSION, cached
from testbed.setup.system import run

LAST_RELEASE = "d76cf30"


def series():
    return load_series(CHECKOUT, VLLM_VERSION)


def link_tree(source, destination):
    """Copy a tree as hard links. The applier never writes through one."""

    def link(old, new):
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    skip = shutil.ignore_patterns(".ready", ".lock")
    shutil.copytree(source, destination, False, skip, link, dirs_exist_ok=True)
    return destination


def patched_tree(without=(), only=()):
    """The official wheel, patched by our applier with all the patches or some."""
    chosen = series().only(only) if only else series().without(without)

    def build(folder):
        link_tree(provision.stock_tree(), folder)
        applier.apply(Tree.locate(str(folder)), chosen)

    inputs = [chosen.digest, *sorted(CHECKOUT.glob("tools/stagewise/apply/*.py"))]
    inputs.append(CHECKOUT / "tools/stagewise/series/diff.py")
    return cached("patched", inputs, build)


def released_tree():
    """The wheel as the last release of stagewise patches it, from git's history."""

    def build(folder):
        link_tree(provision.stock_tree(), folder)
        with tempfile.TemporaryDirectory() as old:
            run("git", "archive", "-o", f"{old}/all.tar", LAST_RELEASE, cwd=CHECKOUT)
            shutil.unpack_archive(f"{old}/all.tar", old)
            run(sys.executable, "-I", f"{old}/tools/apply.py", folder)

    return cached("released", [LAST_RELEASE, VLLM_VERSION], build)


def changed_modules(series):
    """The modules of vLLM that a series changes or adds.

    Those for InfiniStore are left out. They need the system's libibverbs, and the
    other tests must pass without it.
    """
    paths = sorted({change.path for patch in series.patches for change in patch.diffs})
    optional = ("/store_client/backends.py", "/store_client/cluster.py")
    return [
        path[:-3].replace("/", ".")
        for path in paths
        if path.startswith("vllm/") and not path.endswith(optional)
    ]
