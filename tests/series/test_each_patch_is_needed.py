"""Without a patch, the test that its header names fails, and in the way it says."""

import re
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from testbed.setup import provision, sandbox, trees
from testbed.setup.cache import SEALED

PATCHES = trees.series().patches


def failures(tests, tree, folder, modules=(), **output):
    """What each case said as it failed. A broken set-up does not count."""
    report = folder / "report.xml"
    options = ["-q", "-p", "no:cacheprovider", f"--junitxml={report}"]
    options += ["--exitfirst"] * (len(tests) == 1)
    options += [f"--basetemp={folder / 'tmp'}", *tests]
    script = f"import {', '.join([*modules, 'pytest'])}; pytest.main()"
    command = ["env", "STAGEWISE_TESTBED_PATIENCE=10", "python", "-c", script, *options]
    assert sandbox.run(command, tree, **output) == 0
    messages = {}
    for case in ElementTree.parse(report).iter("testcase"):
        assert case.find("error") is None
        if (failure := case.find("failure")) is not None:
            messages[case.get("name")] = failure.get("message")
    return messages


def surprise(patch, messages):
    """How the patch's test differed from what its header expects, if it did."""
    fields = patch.message.fields
    # A header names one case, or a function and so all its cases.
    test = fields["Test"].partition("::")[2]
    said = [
        text
        for name, text in messages.items()
        if test in (name, name.partition("[")[0])
    ]
    # The headers of a sealed series do not name a failure.
    expected = "" if SEALED else fields["Fails-With"]
    if not said:
        return "it passed"
    return next((text for text in said if not re.search(expected, text)), None)


def failures_without(patch, folder):
    tree = trees.patched_tree(without=[patch.name])
    # What is left must be whole, or any test would fail.
    modules = trees.changed_modules(trees.series().without([patch.name]))
    tests = [patch.message.fields["Test"]]
    with (folder / "pytest.log").open("w") as log:
        return failures(tests, tree, folder, modules, stdout=log, stderr=log)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Starts the runs of the selected tests, two at a time: each is mostly imports."""
    items = [item for item in request.session.items if item.function is test_left_out]
    with ThreadPoolExecutor(2) as pool:
        yield {
            patch.name: pool.submit(
                failures_without, patch, tmp_path_factory.mktemp(patch.name)
            )
            for patch in (item.callspec.params["patch"] for item in items)
        }
        pool.shutdown(cancel_futures=True)


def runs_on_stock(patch):
    """If not, stock stops the test before it comes to this patch's fault."""
    return "Test-Needs" not in patch.message.fields


@pytest.mark.parametrize(
    "patch",
    [
        pytest.param(p, id=p.name, marks=[pytest.mark.slow] * runs_on_stock(p))
        for p in PATCHES
    ],
)
def test_left_out(patch, runs):
    left = {each.name for each in trees.series().without([patch.name]).patches}
    assert set(patch.message.items("Test-Needs")) <= left
    assert surprise(patch, runs[patch.name].result()) is None


def starts_engines(patch):
    file = patch.message.fields["Test"].partition("::")[0]
    return bool(re.search("engines/|test_(pairs|reports|two_hosts)", file))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "engines",
    [False, pytest.param(True, marks=pytest.mark.slow)],
    ids=["cheap", "engines"],
)
def test_on_stock(tmp_path, engines):
    patches = [p for p in PATCHES if runs_on_stock(p) and starts_engines(p) == engines]
    tests = [patch.message.fields["Test"] for patch in patches]
    messages = failures(tests, provision.stock_tree(), tmp_path)
    surprises = {patch.name: surprise(patch, messages) for patch in patches}
    assert {name: text for name, text in surprises.items() if text} == {}
