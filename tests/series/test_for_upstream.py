"""What `stagewise export --out` writes is fit for upstream."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from stagewise.maintain import upstream
from stagewise.maintain.git import git
from stagewise.series import Series
from testbed.setup import provision, sandbox, trees
from testbed.setup.cache import ON_0_10, VLLM_VERSION
from tests.series.upstream_repository import apply_exported, export
from tests.upstream import runner

SERIES = trees.series()
OFFERED = upstream.select(SERIES, [])


def own_tests(patch):
    return [c.path for c in patch.diffs if c.creates and c.path.startswith("tests/")]


def test_each_patch_applies_and_passes_upstreams_ruff(stagewise, repository, tmp_path):
    git(repository, "reset", "--hard", "stock")
    ruff = [sys.executable, "-m", "ruff"]
    for patch, file in zip(OFFERED, export(stagewise, tmp_path), strict=True):
        git(repository, "am", "-k", "--whitespace=error", str(file))
        message = git(repository, "log", "-1", "--format=%B").decode()
        assert message.startswith(f"{patch.message.subject}\n\n{patch.message.body}")
        assert "Assisted-by:" in message and "Signed-off-by" not in file.read_text()
        text = file.with_suffix(".md").read_text()
        for part in ("## Motivation", "## Modifications", "## Result", "AI assistance"):
            assert part in text
        assert "This change alone was not run on a GPU" in text
        assert ON_0_10 or own_tests(patch), f"{patch.name} brings no test"

        code = [change.path for change in patch.diffs if change.path.endswith(".py")]
        # 0.10.2 formats with yapf, and lints with a ruff that lacks these rules.
        checks = (
            ["check --ignore=UP045,B912"] if ON_0_10 else ["check", "format --check"]
        )
        for check in checks:
            command = [*ruff, *check.split(), "--no-cache", "--quiet", *code]
            subprocess.run(command, cwd=repository, check=True)


@pytest.mark.parametrize("patch", OFFERED, ids=lambda patch: patch.name)
def test_one_patch_with_only_what_it_requires(stagewise, repository, tmp_path, patch):
    apply_exported(stagewise, repository, tmp_path, patch.name)
    subjects = git(repository, "log", "--format=%s", "stock..").decode().splitlines()
    needed = [
        other.message.subject
        for other in reversed(SERIES.patches)
        if patch.name in SERIES.dependents([other.name])
    ]
    assert subjects == needed


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("how", ["in turn", "alone"])
def test_the_tree_imports_and_the_patchs_tests_pass(tmp_path, how):
    jobs = []
    for count, patch in enumerate(OFFERED, 1):
        alone = how == "alone"
        patches = upstream.select(SERIES, [patch.name]) if alone else OFFERED[:count]
        series = Series(VLLM_VERSION, tuple(patches))
        tree = trees.link_tree(provision.stock_tree(), tmp_path / patch.name)
        applier.apply(Tree.locate(str(tree)), series)
        folder, tests = tmp_path, own_tests(patch) * alone
        if tests:
            runner.prepare(folder := tmp_path / f"{patch.name}-tests", series)
        jobs.append([str(tree), str(folder), trees.changed_modules(series), tests])
    (file := tmp_path / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("in_each_tree.py")
    assert sandbox.run(["python", script, file], provision.stock_tree()) == 0
