"""Carries a series to another release by three-way merge."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from stagewise import workbench
from stagewise.errors import StagewiseError
from stagewise.git import git, git_succeeds
from stagewise.series import Series
from stagewise.tree import Tree

CLEAN, UPSTREAM, CONFLICT = "clean", "upstream", "conflict"


@dataclass(frozen=True)
class Carried:
    """How one patch fares: `clean`, already `upstream`, or in `conflict` in `files`."""

    name: str
    state: str
    files: list[str]


def rebase(
    home: Path, version: str, source: Path, target: Path, folder: Path
) -> tuple[str, list[Carried]]:
    """Lay a series out in `folder`, and rebase it onto the sdist `target`.

    The rebase stops at the first conflict, for `git rebase --continue`.

    Returns:
        The target's version, and what becomes of every patch.
    """
    with tempfile.TemporaryDirectory() as scratch:
        tree = workbench.unpack(target, Path(scratch))
        onto = _version_of(tree, target)
        series = workbench.lay_out(home, source, folder, version)
        old = git(folder, "rev-parse", workbench.BASE_TAG).decode().strip()
        git(folder, f"--work-tree={tree.root}", "add", "--all", "--force")
    files = git(folder, "write-tree").decode().strip()
    new = (
        git(folder, "commit-tree", files, "-p", old, "-m", f"vLLM {onto}")
        .decode()
        .strip()
    )
    git(folder, "reset", "--quiet", "--hard")
    git(folder, "tag", "--force", workbench.BASE_TAG, new)
    git(folder, "config", "stagewise.series", onto)

    carried = _survey(folder, series, old)
    git_succeeds(folder, "rebase", "--empty=drop", "--onto", new, old, workbench.BRANCH)
    return onto, carried


def _version_of(tree: Tree, target: Path) -> str:
    if tree.version is None:
        raise StagewiseError(
            "bad-source", f"{target} does not state its version. Pass vLLM's sdist."
        )
    return tree.version.partition("+")[0]


def _survey(folder: Path, series: Series, old: str) -> list[Carried]:
    """Try every patch. Conflicts go the patch's way, as later ones build on it."""
    commits = git(folder, "rev-list", "--reverse", f"{old}..").decode().split()
    git(folder, "checkout", "--quiet", "--detach", workbench.BASE_TAG)
    carried = []
    for patch, commit in zip(series.patches, commits, strict=True):
        git_succeeds(folder, "cherry-pick", "--no-commit", commit)
        unmerged = git(folder, "diff", "--name-only", "-z", "--diff-filter=U")
        if files := unmerged.decode().split("\0")[:-1]:
            state = CONFLICT
            git(folder, "reset", "--quiet", "--hard")
            git_succeeds(folder, "cherry-pick", "--no-commit", "-Xtheirs", commit)
            git(folder, "add", "--update")
        else:
            state = (
                UPSTREAM
                if git_succeeds(folder, "diff", "--cached", "--quiet")
                else CLEAN
            )
        git(folder, "commit", "--quiet", "--allow-empty", f"--message={patch.name}")
        carried.append(Carried(patch.name, state, files))
    return carried
