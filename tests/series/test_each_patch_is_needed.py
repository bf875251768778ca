"""Without a patch, the test that its header names fails."""

import re
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from testbed import provision, sandbox, trees

PATCHES = trees.series().patches


def failed_tests(tests, tree, folder, modules=(), **output):
    """The functions that failed in their own body. A broken set-up does not count."""
    report = folder / "report.xml"
    options = ["-q", "-p", "no:cacheprovider", f"--junitxml={report}"]
    options += ["--exitfirst"] * (len(tests) == 1)
    options += [f"--basetemp={folder / 'tmp'}", *tests]
    script = f"import {', '.join([*modules, 'pytest'])}; pytest.main()"
    assert sandbox.run(["python", "-c", script, *options], tree, **output) == 0
    failed = set()
    for case in ElementTree.parse(report).iter("testcase"):
        assert case.find("error") is None
        if case.find("failure") is not None:
            failed.add(case.get("name").partition("[")[0])
    return failed


def function(patch):
    return patch.message.fields["Test"].partition("::")[2].partition("[")[0]


def failed_without(patch, folder):
    tree = trees.patched_tree(without=[patch.name])
    # What is left must be whole, or any test would fail.
    modules = trees.changed_modules(trees.series().without([patch.name]))
    tests = [patch.message.fields["Test"]]
    with (folder / "pytest.log").open("w") as log:
        return failed_tests(tests, tree, folder, modules, stdout=log, stderr=log)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Starts the runs of the selected tests, two at a time: each is mostly imports."""
    items = [item for item in request.session.items if item.function is test_left_out]
    with ThreadPoolExecutor(2) as pool:
        yield {
            patch.name: pool.submit(
                failed_without, patch, tmp_path_factory.mktemp(patch.name)
            )
            for patch in (item.callspec.params["patch"] for item in items)
        }
        pool.shutdown(cancel_futures=True)


@pytest.mark.slow
@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_left_out(patch, runs):
    assert runs[patch.name].result() == {function(patch)}


def starts_engines(patch):
    return bool(
        re.search(
            "engines/|pairs|reports|hosts",
            patch.message.fields["Test"].partition("::")[0],
        )
    )


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "engines",
    [False, pytest.param(True, marks=pytest.mark.slow)],
    ids=["cheap", "engines"],
)
def test_on_stock(tmp_path, engines):
    patches = [patch for patch in PATCHES if starts_engines(patch) == engines]
    tests = [patch.message.fields["Test"] for patch in patches]
    failed = failed_tests(tests, provision.stock_tree(), tmp_path)
    assert failed == {function(patch) for patch in patches}
