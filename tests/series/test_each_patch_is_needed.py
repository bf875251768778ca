"""Without a patch, the test that its header names fails."""

from xml.etree import ElementTree

import pytest

from tests.testbed import provision, sandbox, trees

PATCHES = trees.series().patches


def failed_tests(tests, tree, folder, modules=()):
    """The functions that failed in their own body. A broken set-up does not count."""
    report = folder / "report.xml"
    options = ["-q", "-p", "no:cacheprovider", f"--junitxml={report}"]
    options += ["--exitfirst"] * (len(tests) == 1)
    options += [f"--basetemp={folder / 'tmp'}", *tests]
    script = f"import {', '.join([*modules, 'pytest'])}; pytest.main()"
    assert sandbox.run(["python", "-c", script, *options], tree) == 0
    failed = set()
    for case in ElementTree.parse(report).iter("testcase"):
        assert case.find("error") is None
        if case.find("failure") is not None:
            failed.add(case.get("name").partition("[")[0])
    return failed


def function(patch):
    return patch.message.fields["Test"].partition("::")[2].partition("[")[0]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_left_out(patch, tmp_path):
    tree = trees.patched_tree(without=[patch.name])
    # What is left must be whole, or any test would fail.
    changed = {
        c.path for p in trees.series().without([patch.name]).patches for c in p.diffs
    }
    modules = [
        p[:-3].replace("/", ".") for p in sorted(changed) if p.startswith("vllm/")
    ]
    tests = [patch.message.fields["Test"]]
    assert failed_tests(tests, tree, tmp_path, modules) == {function(patch)}


@pytest.mark.slow
def test_on_stock(tmp_path):
    tests = [patch.message.fields["Test"] for patch in PATCHES]
    failed = failed_tests(tests, provision.stock_tree(), tmp_path)
    assert failed == {function(patch) for patch in PATCHES}
