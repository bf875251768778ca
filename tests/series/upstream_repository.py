"""Exports patches into a git repository of vLLM's source."""

import shutil
from pathlib import Path

from stagewise.maintain.git import git
from testbed.setup.cache import VLLM_VERSION


def export(stagewise, folder, *names):
    status, report = stagewise(
        "export", "--vllm", VLLM_VERSION, "--out", folder, *names
    )
    assert status == 0
    return [Path(file) for file in report["files"] if file.endswith(".patch")]


def apply_exported(stagewise, repository, folder, *names):
    """Leave the repository as stock with these patches and what they require."""
    # What an earlier case that failed has left.
    shutil.rmtree(repository / ".git/rebase-apply", ignore_errors=True)
    git(repository, "reset", "--hard", "stock")
    git(repository, "am", "-k", *map(str, export(stagewise, folder, *names)))
