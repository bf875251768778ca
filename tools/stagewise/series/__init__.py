"""Reads a series: `patches/<version>/` and the overlay files that it brings."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.paths import is_runtime_path, is_safe_path
from stagewise.series import diff
from stagewise.series.subsets import keep_only

FIELDS = ("Bug", "Overlay", "Requires", "Test", "Remove-When")
_ORDER = (
    *("Bug", "Upstream", "Overlay", "Track", "Requires"),
    *("Test", "Test-Needs", "Fails-With", "Remove-When"),
)
# The parts of the newest series, in their order. Those before "faults" stand alone.
TRACKS = ("core", "stages", "fixes", "layouts", "faults", "push", "store", "local")
PATCH_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")
_FIELD = re.compile(r"([A-Z][A-Za-z-]*):\s*(.*)")


def default_home() -> Path:
    """The folder that holds `patches/` and `overlay/`: ours, or the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package if (package / "patches").is_dir() else package.parents[1]


@dataclass(frozen=True)
class Message:
    """A commit message whose last paragraph is `Field: value` lines."""

    subject: str
    body: str
    fields: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Message":
        """Split a commit message. An indented line continues the field above."""
        subject, *paragraphs = re.split(r"\n\s*\n", text.strip())
        last = re.sub(r"\n[ \t]+", " ", paragraphs[-1]) if paragraphs else ""
        matches = [_FIELD.fullmatch(line.strip()) for line in last.split("\n")]
        fields = {}
        if all(matches):
            fields = {match[1]: match[2] for match in matches if match}
            paragraphs.pop()
        return cls(" ".join(subject.split()), "\n\n".join(paragraphs), fields)

    def __str__(self) -> str:
        order = [*_ORDER, *sorted(self.fields.keys() - _ORDER)]
        fields = (f"{key}: {self.fields[key]}" for key in order if key in self.fields)
        return "\n\n".join([self.subject, self.body, "\n".join(fields)]) + "\n"

    def items(self, field: str) -> list[str]:
        """The comma-separated values of a field; `none` is no value."""
        values = (value.strip() for value in self.fields.get(field, "").split(","))
        return [value for value in values if value and value != "none"]

    def missing(self) -> list[str]:
        """The required parts that the message lacks."""
        absent = [field for field in FIELDS if not self.fields.get(field)]
        return absent if self.body else ["a description", *absent]


@dataclass(frozen=True)
class Patch:
    """One idea: its hunks, with its overlay files as diffs that create them."""

    name: str
    message: Message
    diffs: tuple[diff.FileDiff, ...]


@dataclass(frozen=True)
class Series:
    """The patches for one vLLM release, in order."""

    version: str
    patches: tuple[Patch, ...]

    @property
    def digest(self) -> str:
        """Names the code that an engine runs; prose and tests do not count."""
        code = [
            (change.path, [hunk.lines for hunk in change.hunks])
            for patch in self.patches
            for change in patch.diffs
            if is_runtime_path(change.path)
        ]
        return hashlib.sha256(repr((self.version, code)).encode()).hexdigest()[:16]

    def dependents(self, names: Iterable[str]) -> set[str]:
        """The named patches and all that require them."""
        found = set(names)
        for patch in self.patches:
            if found.intersection(patch.message.items("Requires")):
                found.add(patch.name)
        return found

    def requirements(self, names: Iterable[str]) -> set[str]:
        """The named patches and all that they require."""
        known = [patch.name for patch in self.patches]
        wanted = {name.removesuffix(".patch") for name in names}
        if unknown := sorted(wanted.difference(known)):
            raise StagewiseError(
                "unknown-patch",
                f"the series for vLLM {self.version} has no {', '.join(unknown)}. "
                f"Choose from: {', '.join(known)}.",
            )
        for patch in reversed(self.patches):
            if patch.name in wanted:
                wanted.update(patch.message.items("Requires"))
        return wanted

    def without(self, names: Iterable[str]) -> "Series":
        """The series less the named patches and all that require them."""
        return self._subset({p.name for p in self.patches} - self.dependents(names))

    def only(self, names: Iterable[str]) -> "Series":
        """The series of the named patches and all that they require."""
        return self._subset(self.requirements(names))

    def _subset(self, kept: set[str]) -> "Series":
        files: dict[str, dict[str, diff.FileDiff]] = {}
        for patch in self.patches:
            for change in patch.diffs:
                files.setdefault(change.path, {})[patch.name] = change
        files = {path: keep_only(changes, kept) for path, changes in files.items()}
        patches = (
            replace(patch, diffs=tuple(files[c.path][patch.name] for c in patch.diffs))
            for patch in self.patches
            if patch.name in kept
        )
        return Series(self.version, tuple(patches))


def supported_versions(home: Path) -> list[str]:
    """The vLLM releases that have a series, oldest first."""
    versions = [path.parent.name for path in home.glob("patches/*/series")]
    return sorted(versions, key=release_numbers)


def release_numbers(version: str) -> list[int]:
    """The leading numbers of a version, by which releases are ordered."""
    numbers = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return [int(n) for n in numbers[0].split(".")] if numbers else []


def next_release(version: str, releases: Iterable[str]) -> str | None:
    """The first of some releases, given oldest first, that is not before `version`."""
    own = release_numbers(version)
    return next((r for r in releases if own and release_numbers(r) >= own), None)


def nearest_release(version: str, releases: Iterable[str]) -> str | None:
    """The release with the closest numbers. Of two as close, the later."""

    def distance(release: str) -> tuple[int, bool]:
        return abs(position(release) - position(version)), position(release) < position(
            version
        )

    def position(release: str) -> int:
        major, minor, micro, *_ = *release_numbers(release), 0, 0
        return (major * 1000 + minor) * 1000 + micro

    return (
        min(releases, key=distance, default=None) if release_numbers(version) else None
    )


def overlay_folder(home: Path, version: str) -> Path:
    """Where a series' new modules are. A sealed series carries its own."""
    own = home / "patches" / version / "overlay"
    return own if own.is_dir() else home / "overlay"


def _where_to_move(version: str, supported: list[str]) -> str:
    nearest = nearest_release(version, supported)
    target = next_release(version, supported) or nearest
    if target is None:
        return "Install a supported release"
    if target == nearest:
        return f"Move to vLLM {target}, the nearest"
    return f"Move to vLLM {target}, or back to {nearest}, the nearest"


def load_series(home: Path, version: str) -> Series:
    """Read the series for a vLLM release."""
    supported = supported_versions(home)
    if version not in supported:
        cure = _where_to_move(version, supported)
        raise StagewiseError(
            "unsupported-version",
            f"there are no patches for vLLM {version}; supported: "
            f"{', '.join(supported) or 'none'}. {cure}, or "
            "pass --vllm VERSION to try that series on this tree.",
        )
    index = home / "patches" / version / "series"
    modules = overlay_folder(home, version)
    patches: dict[str, Patch] = {}
    for line in _read(index).decode(errors="replace").splitlines():
        if not (entry := line.partition("#")[0].strip()):
            continue
        name = entry.removesuffix(".patch")
        if not PATCH_NAME.fullmatch(name):
            raise _damaged(index, f"{entry!r} is not the name of a patch file")
        if name in patches:
            raise _damaged(index, f"it lists {entry} twice")
        patches[name] = _load_patch(modules, index.with_name(f"{name}.patch"))
    if not patches:
        raise _damaged(index, "it lists no patch")
    return Series(version, tuple(patches.values()))


def _load_patch(modules: Path, file: Path) -> Patch:
    header, *rest = re.split(rb"(?m)^(?=diff --git )", _read(file), maxsplit=1)
    text = header.decode(errors="replace").strip()
    if not text.startswith("Subject:"):
        raise _damaged(file, "it does not start with 'Subject:'")
    message = Message.parse(text.removeprefix("Subject:"))
    if missing := message.missing():
        raise _damaged(file, f"its header lacks {', '.join(missing)}")
    try:
        diffs = diff.parse(b"".join(rest))
    except diff.MalformedDiff as error:
        raise _damaged(file, str(error)) from None
    overlay = message.items("Overlay")
    for path in [*overlay, *(change.path for change in diffs)]:
        if not is_safe_path(path):
            raise _damaged(file, f"the path {path!r} is not inside the vLLM tree")
    for path in overlay:
        diffs.append(diff.FileDiff.between(path, None, _read(modules / path)))
    if not diffs:
        raise _damaged(file, "it changes nothing")
    return Patch(file.stem, message, tuple(diffs))


def _read(file: Path) -> bytes:
    try:
        return diff.normalize(file.read_bytes())
    except OSError as error:
        raise _damaged(file, str(error.strerror)) from None


def _damaged(file: Path, cause: str) -> StagewiseError:
    return StagewiseError(
        "bad-series",
        f"cannot use {file}: {cause}. Restore the file, or reinstall stagewise.",
    )
