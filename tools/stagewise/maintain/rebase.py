"""Carries a series to another release by three-way merge."""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from stagewise.apply.tree import Tree
from stagewise.errors import StagewiseError
from stagewise.maintain import workbench
from stagewise.maintain.git import git, git_succeeds
from stagewise.maintain.names import Source, find_gone
from stagewise.paths import is_runtime_path
from stagewise.series import Patch, Series

CLEAN, UPSTREAM, CONFLICT = "clean", "upstream", "conflict"


@dataclass(frozen=True)
class Carried:
    """How one patch fares: `clean`, already `upstream`, or in `conflict` in `files`.

    Attributes:
        regions: How many places conflict. A file that is gone counts as one.
        gone: What the patch imports or overrides that the new release lacks.
    """

    name: str
    state: str
    files: list[str]
    regions: int = 0
    gone: list[str] = field(default_factory=list)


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
    before, after = _source(folder, old), _source(folder, workbench.BASE_TAG)
    for patch, commit in zip(series.patches, commits, strict=True):
        git_succeeds(folder, "cherry-pick", "--no-commit", commit)
        unmerged = git(folder, "diff", "--name-only", "-z", "--diff-filter=U")
        files = unmerged.decode().split("\0")[:-1]
        regions = sum(_count_regions(folder / file) for file in files)
        if files:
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
        gone = _gone(folder, patch, commit, before, after)
        carried.append(Carried(patch.name, state, files, regions, gone))
    return carried


def _count_regions(file: Path) -> int:
    text = file.read_bytes() if file.exists() else b""
    return len(re.findall(rb"(?m)^<{7} ", text)) or 1


def _source(folder: Path, revision: str) -> Source:
    listing = git(folder, "ls-tree", "-r", "-z", "--name-only", revision, "vllm")
    paths = set(listing.decode().split("\0"))
    return Source(
        lambda path: (
            git(folder, "show", f"{revision}:{path}") if path in paths else None
        )
    )


def _gone(
    folder: Path, patch: Patch, commit: str, before: Source, after: Source
) -> list[str]:
    """The names that a patch's commit starts to use, and that `after` has lost."""
    patched, parent = _source(folder, commit), _source(folder, f"{commit}^")
    gone: set[str] = set()
    for change in patch.diffs:
        if is_runtime_path(change.path) and change.path.endswith(".py"):
            ours = patched.uses(change.path) - parent.uses(change.path)
            gone |= find_gone(ours, before, after)
    return sorted(gone)
