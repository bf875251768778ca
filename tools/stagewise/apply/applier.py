"""Applies, reverts and inspects a series in a vLLM tree."""

from dataclasses import dataclass, field
from pathlib import Path

from stagewise.apply import transaction
from stagewise.apply.plan import (
    ABSENT,
    APPLIED,
    CONFLICTING,
    Files,
    PatchState,
    Unpatched,
    plan_series,
    unpatch,
)
from stagewise.apply.record import Record, read_record
from stagewise.apply.tree import Tree
from stagewise.errors import StagewiseError
from stagewise.paths import is_runtime_path
from stagewise.series import Series, load_series, supported_versions


@dataclass
class Outcome:
    """What a run found and did.

    Attributes:
        series: The series used. None for a revert, which needs only the record.
        digest: The digest of the patch set that the tree holds after the run.
        states: Where each patch stands after the run.
        files: The paths that were written, or that a dry run would write.
        notes: Things that the user should know.
    """

    series: Series | None = None
    digest: str | None = None
    states: tuple[PatchState, ...] = ()
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def choose_series(home: Path, tree: Tree, requested: str | None) -> Series:
    """The requested series, or the one for the tree's release."""
    if not (tree.package / "__init__.py").is_file():
        raise StagewiseError(
            "no-vllm",
            f"vLLM was uninstalled from {tree.root}. Install it again, or remove "
            "what stagewise added with --revert.",
        )
    version = requested or tree.version
    if not requested and version not in supported_versions(home):
        # Whoever patched this tree has already chosen, for this very version.
        record = read_record(tree)
        if record and not unpatch(tree, record).replaced:
            version = record.series
    if version is None:
        raise StagewiseError(
            "unknown-version",
            f"{tree.root} does not state its vLLM version. Pass --vllm VERSION, "
            f"with one of: {', '.join(supported_versions(home))}.",
        )
    # Builds for other CUDA versions add a local part: 0.36.0+cu129.
    return load_series(home, version.removeprefix("v").partition("+")[0])


def status(tree: Tree, series: Series) -> Outcome:
    """Where each patch of the series stands."""
    with transaction.locked(tree):
        record = read_record(tree)
        unpatched = unpatch(tree, record)
        plan = plan_series(tree, series, unpatched)
    digest = _digest(record, unpatched)
    # The record does not cover files that held a patch before we came.
    if digest == series.digest and {ABSENT, CONFLICTING} & {
        s.state for s in plan.states
    }:
        digest = None
    notes = _notes(record, unpatched)
    names = {patch.name for patch in series.patches}
    held = record.patches if record and digest not in (None, series.digest) else ()
    if held and names.issuperset(held) and series.only(held).digest == digest:
        notes.append(
            f"This tree holds only {len(held)} of these {len(names)} patches, as after "
            "--only. Pass that to --status too."
        )
    elif held and names.issubset(held) and len(held) > len(names):
        notes.append("This tree holds other patches too. Applying takes those out.")
    elif digest not in (None, series.digest):
        notes.append(
            f"Another stagewise release patched this tree. Applying replaces its "
            f"patch set with {series.digest}."
        )
    return Outcome(series, digest, plan.states, notes=notes)


def apply(tree: Tree, series: Series, *, dry_run: bool = False) -> Outcome:
    """Make the tree hold exactly this series, or raise and leave it untouched."""
    with transaction.locked(tree):
        old = read_record(tree)
        unpatched = unpatch(tree, old)
        _refuse_entangled(tree, unpatched)
        plan = plan_series(tree, series, unpatched)
        for state in plan.states:
            if state.state == CONFLICTING:
                raise StagewiseError(
                    "conflict",
                    f"the patch {state.patch.name} does not fit: {state.reason}. "
                    f"Nothing was changed. Restore that file to vLLM "
                    f"{series.version}, or see --status for all conflicts.",
                )
        wanted = unpatched.files | {c.path: c.patched for c in plan.changes}
        files = _differing(tree, wanted)
        names = tuple(patch.name for patch in series.patches)
        new = Record(series.version, series.digest, names, plan.changes)
        if files or _digest(old, unpatched) != series.digest:
            transaction.require_writable(tree, files)
            if not dry_run:
                transaction.commit(tree, files, old, new)
        elif not dry_run:
            transaction.remove_leftovers(tree)
    notes = _notes(old, unpatched)
    if dry_run:
        return Outcome(series, _digest(old, unpatched), plan.states, [*files], notes)
    states = tuple(
        PatchState(s.patch, APPLIED) if s.state == ABSENT else s for s in plan.states
    )
    return Outcome(series, series.digest, states, [*files], notes)


def revert(tree: Tree) -> Outcome:
    """Take out everything that any stagewise release has put in."""
    with transaction.locked(tree):
        record = read_record(tree)
        unpatched = unpatch(tree, record)
        _refuse_entangled(tree, unpatched)
        files = _differing(tree, unpatched.files)
        if record:
            transaction.require_writable(tree, files)
            transaction.commit(tree, files, record, None)
        else:
            transaction.remove_leftovers(tree)
    return Outcome(files=[*files], notes=_notes(record, unpatched))


def _differing(tree: Tree, wanted: Files) -> Files:
    return {path: wanted[path] for path in wanted if wanted[path] != tree.read(path)}


def _digest(record: Record | None, unpatched: Unpatched) -> str | None:
    """The recorded digest, if the package still holds that whole patch set."""
    lost = (*unpatched.replaced, *unpatched.entangled)
    return record.digest if record and not any(map(is_runtime_path, lost)) else None


def _refuse_entangled(tree: Tree, unpatched: Unpatched) -> None:
    if unpatched.entangled:
        files = ", ".join(str(tree.file(path)) for path in unpatched.entangled)
        raise StagewiseError(
            "edited",
            f"lines that stagewise wrote were edited in {files}. Nothing was "
            "changed. Save your edit elsewhere, then undo it or restore vLLM's own "
            "file, and run the command again.",
        )


def _notes(record: Record | None, unpatched: Unpatched) -> list[str]:
    notes = []
    if record and record.digest is None:
        notes.append("An earlier run was interrupted.")
    elif unpatched.replaced:
        notes.append(
            f"vLLM was reinstalled or reset after it was patched: "
            f"{len(unpatched.replaced)} patched file(s) had been replaced."
        )
    notes += (f"Your own edit to {path} is kept." for path in unpatched.edited)
    return notes
