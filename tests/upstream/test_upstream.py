"""vLLM's own tests still pass."""

import pytest

from testbed.setup import trees
from testbed.setup.cache import ON_0_10
from tests.upstream import runner

# An hour, since one test here is all of upstream's.
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    """Runs the suites on one tree, once, and prints the counts."""
    results = {}
    reporter = pytestconfig.pluginmanager.get_plugin("terminalreporter")
    capture = pytestconfig.pluginmanager.get_plugin("capturemanager")

    def outcomes(tree):
        if tree not in results:
            folder = tmp_path_factory.mktemp(tree)
            results[tree] = runner.run(folder, patched=tree == "patched")
            with capture.global_and_fixture_disabled():
                counts = runner.summary(results[tree])
                reporter.write_line(
                    f"Upstream's tests on {tree}: {counts}; in {folder}"
                )
        return results[tree]

    return outcomes


def test_every_test_file_that_we_patch_is_run():
    changed = {c.path for patch in trees.series().patches for c in patch.diffs}
    tests = {path for path in changed if path.rpartition("/")[2].startswith("test_")}
    # Upstream's sweeps of accuracy need two GPUs.
    tests = {path for path in tests if "/nixl_integration/" not in path}
    assert tests and tests <= set(runner.SUITES)


def test_nothing_fails_on_the_patched_tree(outcomes):
    assert runner.having(outcomes("patched"), "failed") == []
    assert len(runner.having(outcomes("patched"), "passed")) > (
        100 if ON_0_10 else 1500
    )


@pytest.mark.slow
def test_what_passes_on_stock_passes_when_patched(outcomes):
    """Unless it tests a refusal that a patch lifts."""
    assert runner.having(outcomes("stock"), "failed") == []
    lost = set(runner.having(outcomes("stock"), "passed"))
    lost -= set(runner.having(outcomes("patched"), "passed"))
    assert sorted(name.partition("::")[2] for name in lost) == sorted(runner.LIFTED)
