"""Runs upstream's suites from the sdist, against the stock or the patched wheel."""

import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from testbed.setup import provision, sandbox, trees
from testbed.setup.cache import VLLM_VERSION

HERE = Path(__file__).parent


def entries(name):
    lines = (HERE / VLLM_VERSION / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


SUITES = entries("suites.txt")
CANNOT_RUN = entries("cannot_run.txt")
LIFTED = entries("lifted.txt")


def prepare(folder, series):
    """Make a folder from which to run upstream's tests, as a series leaves them."""
    trees.link_tree(provision.source(), folder)
    if series:
        applier.apply(Tree.locate(str(folder)), series)
    # The tests must import the wheel, which has the compiled parts.
    shutil.rmtree(folder / "vllm")
    shutil.rmtree(folder / "vllm.egg-info")
    shutil.copy(HERE / "cpu_plugin.py", folder)


def run(folder, *, patched):
    """The outcome of each test by its id."""
    prepare(folder, trees.series() if patched else None)
    present = [suite for suite in SUITES if patched or (folder / suite).exists()]
    selection = [
        *(suite for suite in present if suite not in CANNOT_RUN),
        *(f"--deselect={test}" for test in CANNOT_RUN),
    ]
    options = ["-q", "-p", "cpu_plugin", "--timeout=300", "--junitxml=report.xml"]
    tree = trees.patched_tree() if patched else provision.stock_tree()
    with (folder / "pytest.log").open("w") as log:
        command = ["python", "-m", "pytest", *options, *selection]
        status = sandbox.run(command, tree, cwd=folder, stdout=log, stderr=log)
    assert status in (0, 1), f"pytest exited with {status}; see {log.name}"

    outcomes = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "skipped" if "skipped" in tags else "passed"
        name = f"{case.get('classname')}::{case.get('name')}"
        outcomes[name] = "failed" if tags & {"failure", "error"} else outcome
    return outcomes


def having(outcomes, outcome):
    return sorted(name for name in outcomes if outcomes[name] == outcome)


def summary(outcomes):
    return ", ".join(f"{n} {kind}" for kind, n in Counter(outcomes.values()).items())
