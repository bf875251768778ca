"""Replaces a tree's files together, and one run at a time.

Every new byte is first written to a staging folder, so a full disk stops the run
before any file has changed. Only renames follow. They are bracketed by two records:
the first lists each file's old and new state, so that the next run can finish or
undo a run that was killed anywhere in between.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stagewise.apply.plan import Files
from stagewise.apply.record import RECORD_PATH, Record
from stagewise.apply.tree import Tree
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class _Step:
    """A file to replace. `new` and `old` are staged copies; None is no file."""

    target: Path
    new: Path | None
    old: Path | None


@contextlib.contextmanager
def locked(tree: Tree) -> Iterator[None]:
    """Wait for other runs. Locks the folder itself, so nothing is created."""
    descriptor = os.open(tree.package, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def require_writable(tree: Tree, files: Files) -> None:
    """Refuse a tree in which any of the files could not be replaced."""
    for path in [RECORD_PATH, *files]:
        folder = next(p for p in tree.file(path).parents if p.exists())
        if not os.access(folder, os.W_OK | os.X_OK):
            raise StagewiseError(
                "read-only",
                f"cannot write to {folder}. Run this as the user who owns vLLM, or "
                "while the image is built if its file system is read-only.",
            )


def commit(tree: Tree, files: Files, old: Record | None, new: Record | None) -> None:
    """Write `files` and replace the record `old` by `new`. None is no record."""
    known = (*(new.changes if new else ()), *(old.changes if old else ()))
    # Deleting a missing file again clears the folders that a killed run left.
    missing = {c.path: None for c in known if not tree.file(c.path).exists()}
    writes = [*(missing | files).items(), (RECORD_PATH, new.encode() if new else None)]
    if latest := new or old:
        interim = replace(latest, digest=None, changes=tuple(dict.fromkeys(known)))
        writes.insert(0, (RECORD_PATH, interim.encode()))
    try:
        remove_leftovers(tree)
        _install_all(tree, _stage_all(tree, writes))
    except OSError as error:
        raise StagewiseError(
            "write-failed",
            f"could not write to {tree.package}: {error}. "
            "Put that right and run the command again.",
        ) from None
    finally:
        remove_leftovers(tree)


def remove_leftovers(tree: Tree) -> None:
    """Remove staged files, and our folder if it holds no record."""
    shutil.rmtree(tree.state / "staging", ignore_errors=True)
    with contextlib.suppress(OSError):
        tree.state.rmdir()


def _stage_all(tree: Tree, writes: Sequence[tuple[str, bytes | None]]) -> list[_Step]:
    staging = tree.state / "staging"
    staging.mkdir(parents=True)
    # Whoever can import vLLM must be able to read the record, whatever our umask.
    shutil.copymode(tree.package, tree.state)
    steps = []
    before = {path: tree.read(path) for path, _ in writes}
    for i, (path, content) in enumerate(writes):
        target = tree.file(path)
        like = target if target.exists() else tree.package / "__init__.py"
        new = _stage(staging / f"{i}.new", content, like)
        steps.append(
            _Step(target, new, _stage(staging / f"{i}.old", before[path], like))
        )
        before[path] = content
    return steps


def _stage(file: Path, content: bytes | None, like: Path) -> Path | None:
    """Write a file to disk, with the mode and, if we may, the owner of `like`."""
    if content is None:
        return None
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    if like.exists():
        status = like.stat()
        with contextlib.suppress(OSError):
            os.chown(file, status.st_uid, status.st_gid)
        file.chmod(stat.S_IMODE(status.st_mode))
    return file


def _install_all(tree: Tree, steps: Sequence[_Step]) -> None:
    done: list[_Step] = []
    try:
        for step in steps:
            _install(tree, step.new, step.target)
            done.append(step)
    except OSError:
        for step in reversed(done):
            _install(tree, step.old, step.target)
        raise


def _install(tree: Tree, staged: Path | None, target: Path) -> None:
    _remove_bytecode(target)
    if staged is None:
        target.unlink(missing_ok=True)
        _prune(tree, target.parent)
        return
    for folder in reversed([p for p in target.parents if not p.exists()]):
        folder.mkdir()
        shutil.copymode(folder.parent, folder)
    # Never write in place: uv hard-links installed files to its cache.
    os.replace(staged, target)


def _remove_bytecode(source: Path) -> None:
    if source.suffix != ".py":
        return
    folders = [source.parent / "__pycache__"]
    if prefix := os.environ.get("PYTHONPYCACHEPREFIX"):
        folders.append(Path(prefix, *source.parent.parts[1:]))
    for folder in folders:
        for compiled in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
            compiled.unlink(missing_ok=True)


def _prune(tree: Tree, folder: Path) -> None:
    """Remove the folders that deleting a file has left empty."""
    with contextlib.suppress(OSError):
        (folder / "__pycache__").rmdir()
    with contextlib.suppress(OSError):
        while folder not in (tree.package, tree.root):
            if folder.exists():
                folder.rmdir()
            folder = folder.parent
