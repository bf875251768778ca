"""Works out every file of a tree with and without the patches. Writes nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stagewise.apply.record import Change, Record
from stagewise.apply.tree import Tree
from stagewise.paths import is_runtime_path
from stagewise.series import Patch, Series
from stagewise.series.diff import FileDiff, Mismatch, normalize

# Content by path. None is a missing file.
Files = dict[str, bytes | None]

APPLIED, ABSENT, UPSTREAM, CONFLICTING = "applied", "absent", "upstream", "conflicting"


@dataclass
class Unpatched:
    """The recorded files with our changes taken out and the user's left in.

    Attributes:
        files: Each recorded file without our changes.
        replaced: Files that no longer hold our changes, as after a reinstall.
        edited: Files that hold a user's edit beside our changes.
        entangled: Files in which a user's edit cannot be told from our changes.
    """

    files: Files = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    entangled: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PatchState:
    """Where one patch stands in a tree, and why if it conflicts."""

    patch: Patch
    state: str
    reason: str | None = None


@dataclass(frozen=True)
class Plan:
    """Where each patch stands, and the files that the whole series changes."""

    states: tuple[PatchState, ...]
    changes: tuple[Change, ...]


def unpatch(tree: Tree, record: Record | None) -> Unpatched:
    """Take the recorded changes out of the tree's present files."""
    result = Unpatched()
    changes = record.changes if record else ()
    release = (tree.version or "").partition("+")[0]
    moved_on = record is not None and release not in ("", record.series)
    for path in dict.fromkeys(change.path for change in changes):
        content = result.files[path] = tree.read(path)
        known = [change for change in changes if change.path == path]
        if content is not None and tree.is_as_installed(path, content):
            result.replaced.append(path)
        elif ours := [change for change in known if change.patched == content]:
            result.files[path] = ours[0].original
        elif content is None or any(change.original == content for change in known):
            result.replaced.append(path)
        else:
            _unpatch_edited(result, path, known, moved_on)
    return result


def _unpatch_edited(
    result: Unpatched, path: str, known: Sequence[Change], moved_on: bool
) -> None:
    content = result.files[path]
    diffs = [FileDiff.between(path, old.original, old.patched) for old in known]
    for change in diffs:
        if _holds(change, content):
            result.files[path] = change.reversed().apply(content).content
            result.edited.append(path)
            return
    untouched = any(_offset(change, content) is not None for change in diffs)
    # A checkout that has moved on fits neither way, but has none of our lines.
    ours = {
        line for old in known for line in _lines(old.patched) - _lines(old.original)
    }
    left = len(ours & _lines(content))
    # Another release may well have gained a few such lines of its own.
    gone = bool(ours) and (2 * left < len(ours) if moved_on else not left)
    (result.replaced if untouched or gone else result.entangled).append(path)


def _lines(content: bytes | None) -> set[bytes]:
    return {line.strip() for line in normalize(content or b"").split(b"\n")}


def plan_series(tree: Tree, series: Series, unpatched: Unpatched) -> Plan:
    """Apply the series, in memory, to the tree without our earlier changes."""
    paths = {
        change.path
        for patch in series.patches
        for change in patch.diffs
        if tree.takes(change.path)
    }
    current = {path: tree.read(path) for path in sorted(paths)}
    base = {path: unpatched.files.get(path, current[path]) for path in current}
    present, _ = _peel(series, current)
    upstream, files = _peel(series, base)

    states = []
    for patch in series.patches:
        diffs = [change for change in patch.diffs if change.path in paths]
        entangled = [c.path for c in diffs if c.path in unpatched.entangled]
        if entangled:
            reason = f"{entangled[0]} was edited where it is patched"
            states.append(PatchState(patch, CONFLICTING, reason))
            continue
        if patch.name in upstream:
            state, diffs = UPSTREAM, _runtime_diffs(patch)
        else:
            state = APPLIED if patch.name in present else ABSENT
        try:
            files |= _apply(diffs, files)
            states.append(PatchState(patch, state))
        except Mismatch as error:
            states.append(PatchState(patch, CONFLICTING, str(error)))

    changes = (
        Change(path, base[path], files[path])
        for path in base
        if not _same_text(base[path], files[path])
    )
    return Plan(tuple(states), tuple(changes))


def _peel(series: Series, files: Files) -> tuple[set[str], Files]:
    """The patches whose code the files hold, and the files without that code.

    The last patch comes off first, as it may have changed an earlier one's lines.
    """
    found, files = set(), dict(files)
    for patch in reversed(series.patches):
        diffs = _runtime_diffs(patch)
        if diffs and all(_holds(change, files[change.path]) for change in diffs):
            files |= _apply((change.reversed() for change in diffs), files)
            found.add(patch.name)
    return found, files


def _runtime_diffs(patch: Patch) -> list[FileDiff]:
    return [change for change in patch.diffs if is_runtime_path(change.path)]


def _apply(diffs: Iterable[FileDiff], files: Files) -> Files:
    result: Files = {}
    for change in diffs:
        content = result.get(change.path, files[change.path])
        # An overlay file that is already in place is no conflict.
        in_place = change.creates and _holds(change, content)
        result[change.path] = content if in_place else change.apply(content).content
    return result


def _holds(change: FileDiff, content: bytes | None) -> bool:
    """Whether the change is in the file. In repetitive code a diff can fit both
    ways; the nearer fit decides."""
    backward, forward = _offset(change.reversed(), content), _offset(change, content)
    return backward is not None and (forward is None or backward < forward)


def _offset(change: FileDiff, content: bytes | None) -> int | None:
    try:
        return change.apply(content).offset
    except Mismatch:
        return None


def _same_text(a: bytes | None, b: bytes | None) -> bool:
    return a == b or (a is not None and b is not None and normalize(a) == normalize(b))
