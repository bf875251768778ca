"""Turns a series into git commits on upstream's source, and back."""

import re
import shutil
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from stagewise.apply.applier import choose_series
from stagewise.apply.tree import Tree
from stagewise.errors import StagewiseError
from stagewise.maintain.git import git
from stagewise.paths import is_runtime_path
from stagewise.series import (
    PATCH_NAME,
    Message,
    Series,
    diff,
    load_series,
    overlay_folder,
    release_numbers,
    supported_versions,
)

BASE_TAG, BRANCH = "upstream", "stagewise"
# The commit trailer that names the patch file.
NAME_FIELD = "Patch"


def require_empty(folder: Path) -> None:
    """Refuse a folder that may hold someone's work."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StagewiseError(
            "not-empty",
            f"{folder} already exists. Export its commits and delete it, or name "
            "another folder.",
        )


def lay_out(home: Path, source: Path, folder: Path, version: str | None) -> Series:
    """Create a repository with upstream's source and one commit per patch."""
    require_empty(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        tree = unpack(source, Path(scratch))
        if tree.state.exists():
            raise StagewiseError(
                "bad-source", f"{source} is patched. Revert it, or pass the sdist."
            )
        series = choose_series(home, tree, version)
        git(tree.root, "init", "--quiet", f"--initial-branch={BRANCH}")
        git(tree.root, "config", "gc.auto", "0")
        git(tree.root, "config", "stagewise.series", series.version)
        _commit(tree.root, f"vLLM {series.version}")
        git(tree.root, "tag", BASE_TAG)
        for patch in series.patches:
            for change in patch.diffs:
                _write(tree.file(change.path), _patched(tree, patch.name, change))
            fields = patch.message.fields | {NAME_FIELD: patch.name}
            del fields["Overlay"]
            _commit(tree.root, str(replace(patch.message, fields=fields)))
        tree.root.rename(folder)
    return series


def export(home: Path, folder: Path, *, check: bool = False) -> list[str]:
    """Write the repository's commits to `home`. Returns the paths that differed.

    Only the newest series writes to `overlay/`, and it first seals any other that
    reads from there.
    """
    if not (folder / ".git").exists():
        raise _unexportable(f"{folder} is not a git repository", "Use `stagewise edit`")
    version = git(folder, "config", "--default=", "stagewise.series").decode().strip()
    if not re.fullmatch(r"\d[\w.]*", version):
        raise _unexportable(f"{folder} names no series", "Use `stagewise edit`")
    if git(folder, "status", "--porcelain", "--branch").splitlines()[1:]:
        raise _unexportable(f"{folder} has uncommitted changes", "Commit them first")
    if any((folder / ".git").glob("rebase-*")):
        raise _unexportable(f"{folder} is in a rebase", "Finish it first")

    others = [other for other in supported_versions(home) if other != version]
    is_newest = max([version, *others], key=release_numbers) == version
    modules = "overlay" if is_newest else f"patches/{version}/overlay"
    wanted = _render(folder, version, modules)
    if pin := git(folder, "config", "--default=", "stagewise.sdist").strip():
        wanted[f"patches/{version}/upstream.sha256"] = pin + b"\n"
    for other in others if is_newest else ():
        wanted |= _seal(home, other)
    patterns = f"patches/{version}/*.patch", f"patches/{version}/overlay/**/*"
    for pattern in (*patterns, f"{modules}/**/*"):
        for file in home.glob(pattern):
            if file.is_file() and file.suffix != ".pyc":
                wanted.setdefault(file.relative_to(home).as_posix(), None)
    stale = sorted(path for path in wanted if wanted[path] != _existing(home / path))
    for path in [] if check else stale:
        _write(home / path, wanted[path])
    return stale


def _seal(home: Path, version: str) -> dict[str, bytes | None]:
    """The copies that a series needs before `overlay/` goes to a newer one."""
    source = overlay_folder(home, version)
    return {
        f"patches/{version}/overlay/{path}": _existing(source / path)
        for patch in load_series(home, version).patches
        for path in patch.message.items("Overlay")
    }


def _render(folder: Path, version: str, modules: str) -> dict[str, bytes | None]:
    """The series' files by path, as the commits above the base tag give them."""
    files: dict[str, bytes | None] = {}
    names: list[str] = []
    for commit in (
        git(folder, "rev-list", "--reverse", f"{BASE_TAG}..").decode().split()
    ):
        message = Message.parse(
            git(folder, "log", "-1", "--format=%B", commit).decode()
        )
        name = message.fields.pop(NAME_FIELD, "")
        about = f"the commit {message.subject!r}"
        if not PATCH_NAME.fullmatch(name) or name in names:
            raise _unexportable(
                f"{about} has no name of its own",
                f"End its message with a line such as '{NAME_FIELD}: fix-the-thing'",
            )
        changed = _changed(folder, commit)
        for path in changed:
            if f"{modules}/{path}" in files:
                raise _unexportable(
                    f"{about} changes {path}, which an earlier commit adds",
                    "Move that change into the earlier commit",
                )
        overlay = [p for p in changed if changed[p] == "A" and is_runtime_path(p)]
        message.fields["Overlay"] = ", ".join(overlay) or "none"
        if missing := message.missing():
            raise _unexportable(f"{about} lacks {', '.join(missing)}", "Reword it")
        if unknown := set(message.items("Requires")) - set(names):
            raise _unexportable(
                f"{about} requires {', '.join(sorted(unknown))}, which no earlier "
                "commit is",
                "Reword it or move it",
            )
        for path in overlay:
            files[f"{modules}/{path}"] = git(folder, "show", f"{commit}:{path}")
        hunks = _hunks(folder, commit, [p for p in changed if p not in overlay])
        try:
            diff.parse(hunks)
        except diff.MalformedDiff as error:
            raise _unexportable(f"{about}: {error}", "Change text only") from None
        files[f"patches/{version}/{name}.patch"] = (
            f"Subject: {message}\n".encode() + hunks
        )
        names.append(name)
    if not names:
        raise _unexportable(f"{folder} has no commit above {BASE_TAG}", "Add one")
    files[f"patches/{version}/series"] = "".join(f"{n}.patch\n" for n in names).encode()
    return files


def _changed(folder: Path, commit: str) -> dict[str, str]:
    """Git's status letter for each path that a commit changes."""
    output = git(folder, "diff-tree", "-r", "-z", "--name-status", f"{commit}^", commit)
    fields = output.decode().split("\0")
    return dict(zip(fields[1::2], fields[::2], strict=False))


def _hunks(folder: Path, commit: str, paths: list[str]) -> bytes:
    if not paths:
        return b""
    text = git(folder, "diff-tree", "-p", f"{commit}^", commit, "--", *paths)
    # Blob ids change with every edit to an earlier patch.
    return re.sub(rb"(?m)^index [0-9a-f]+\.\.[0-9a-f]+( \d+)?\n", b"", text)


def unpack(source: Path, scratch: Path) -> Tree:
    """A copy of vLLM's sdist, packed or not, in an empty folder."""
    if source.is_dir():
        skip = shutil.ignore_patterns(".git", "__pycache__")
        root = Tree.locate(str(source)).root
        shutil.copytree(root, scratch / "src", symlinks=True, ignore=skip)
        return Tree.locate(str(scratch / "src"))
    try:
        with tarfile.open(source) as archive:
            # Early releases of Python 3.10 and 3.11 have no filter.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(scratch)
        (root,) = scratch.iterdir()
    except (tarfile.TarError, EOFError, ValueError, FileNotFoundError):
        raise StagewiseError(
            "bad-source", f"{source} is not a whole vLLM sdist. Download it again."
        ) from None
    return Tree.locate(str(root))


def _patched(tree: Tree, name: str, change: diff.FileDiff) -> bytes | None:
    try:
        return change.apply(tree.read(change.path)).content
    except diff.Mismatch as error:
        raise StagewiseError(
            "conflict",
            f"the patch {name} does not fit: {error}. Lay the series out on its own "
            "release, then move the commits with `git rebase`.",
        ) from None


def _existing(file: Path) -> bytes | None:
    return diff.normalize(file.read_bytes()) if file.exists() else None


def _write(file: Path, content: bytes | None) -> None:
    if content is None:
        file.unlink()
    else:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def _commit(folder: Path, message: str) -> None:
    git(folder, "add", "--all", "--force")
    git(folder, "commit", "--quiet", "--cleanup=verbatim", f"--message={message}")


def _unexportable(cause: str, cure: str) -> StagewiseError:
    return StagewiseError("unexportable", f"{cause}. {cure}.")
