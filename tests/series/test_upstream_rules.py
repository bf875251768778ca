"""The newest series keeps upstream's rules: small fixes, and its pre-commit hooks.

test_for_upstream.py runs ruff. The hook for dead code is not run: a module of the
overlay may hold code that only a later patch calls.
"""

import re
import subprocess

import pytest
import yaml

from stagewise.maintain import sending, upstream
from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT
from tests.series.upstream_repository import apply_exported

SERIES = trees.series()
OFFERED = upstream.select(SERIES, [])
SCRIPTS = {
    "check-boolean-context-manager",
    "check-docstring-style",
    "check-forbidden-strings",
    "check-root-lazy-imports",
    "check-spdx-header",
    "check-test-tethering",
    "check-trust-remote-code",
    "validate-config",
}


def test_a_fix_for_stock_users_stands_alone():
    """It has at most four prerequisites, and fits upstream's limit for a fix."""
    entangled = {
        patch.name
        for patch in OFFERED
        if patch.message.subject.startswith("[Bugfix]")
        and "Test-Needs" not in patch.message.fields
        and (
            len(SERIES.requirements([patch.name])) - 1 > 4
            or upstream.added_lines(patch) >= sending.FIX_LINES
        )
    }
    page = (CHECKOUT / "docs/patches.md").read_text()
    exceptions = page.split("### Fixes that do not stand alone")[1].split("\n#")[0]
    assert entangled == set(re.findall(r"^\| `([a-z-]+)`", exceptions, re.M))


@pytest.fixture(scope="module")
def tools():
    return provision.pre_commit_tools()


@pytest.fixture(scope="module")
def python():
    """One that has what upstream's scripts import."""
    return provision.environment() / "bin/python"


def hooks(repository):
    config = yaml.safe_load((repository / ".pre-commit-config.yaml").read_bytes())
    return [hook for source in config["repos"] for hook in source["hooks"]]


def complaints(command, repository):
    result = subprocess.run(command, cwd=repository, capture_output=True, text=True)
    return result.stdout + result.stderr if result.returncode else ""


def ty(tools, *files):
    options = ["--python", tools, "--python-version=3.11", "--output-format=concise"]
    return [tools / "bin/ty", "check", *options, *files]


@pytest.mark.slow
@pytest.mark.parametrize("patch", OFFERED, ids=lambda patch: patch.name)
def test_hooks(stagewise, repository, tmp_path, tools, python, patch):
    apply_exported(stagewise, repository, tmp_path, patch.name)
    files = [change.path for change in patch.diffs]
    code = [file for file in files if file.endswith(".py")]
    commands = [
        [tools / "bin/typos", "--force-exclude", *files],
        ty(tools, *(file for file in code if file.startswith(("vllm/", "tests/")))),
    ]
    scripts = [hook for hook in hooks(repository) if hook["id"] in SCRIPTS]
    assert len(scripts) == len(SCRIPTS)
    for hook in scripts:
        if chosen := [file for file in code if re.search(hook.get("files", ""), file)]:
            commands.append([python, *hook["entry"].split()[1:], *chosen])
    text = "".join(complaints(command, repository) for command in commands)
    assert not text, text


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_whole_tree_has_no_new_type_error(stagewise, repository, tmp_path, tools):
    """This reaches the callers that run only on a GPU."""
    apply_exported(stagewise, repository, tmp_path)
    assert not (text := complaints(ty(tools), repository)), text
