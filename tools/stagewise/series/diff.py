"""Parses unified diffs and applies them as `git apply` does: offsets, no fuzz.

Diffs are held with LF line ends. A target keeps its own line ends and its
byte-order mark.
"""

import codecs
import difflib
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_HUNK_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_IGNORED_HEADERS = (
    b"index ",
    b"new file mode 100644",
    b"deleted file mode 100644",
)
KEEP, DROP, ADD = b" ", b"-", b"+"


class MalformedDiff(ValueError):
    """The text is not a diff that this module can apply."""


class Mismatch(ValueError):
    """The target does not hold the lines that the diff expects."""


@dataclass(frozen=True)
class Hunk:
    """One run of changes with its context, as (marker, line) pairs."""

    old_start: int
    new_start: int
    lines: tuple[tuple[bytes, bytes], ...]

    def reversed(self) -> "Hunk":
        """The hunk that undoes this one."""
        swap = {KEEP: KEEP, DROP: ADD, ADD: DROP}
        lines = tuple((swap[marker], line) for marker, line in self.lines)
        return Hunk(self.new_start, self.old_start, lines)


@dataclass(frozen=True)
class Applied:
    """A file after a diff (None if deleted), and how far its hunks had moved."""

    content: bytes | None
    offset: int = 0


@dataclass(frozen=True)
class FileDiff:
    """All the changes to one file."""

    path: str
    hunks: tuple[Hunk, ...]
    creates: bool = False
    deletes: bool = False

    @classmethod
    def between(cls, path: str, old: bytes | None, new: bytes | None) -> "FileDiff":
        """The diff from `old` to `new`, where None is a missing file."""
        a, b = (split_lines(normalize(text or b"")) for text in (old, new))
        hunks = []
        for group in difflib.SequenceMatcher(None, a, b).get_grouped_opcodes():
            lines: list[tuple[bytes, bytes]] = []
            for tag, a_from, a_to, b_from, b_to in group:
                marker = KEEP if tag == "equal" else DROP
                lines += ((marker, line) for line in a[a_from:a_to])
                if tag != "equal":
                    lines += ((ADD, line) for line in b[b_from:b_to])
            hunks.append(Hunk(group[0][1] + 1, group[0][3] + 1, tuple(lines)))
        return cls(path, tuple(hunks), creates=old is None, deletes=new is None)

    def reversed(self) -> "FileDiff":
        """The diff that undoes this one."""
        hunks = tuple(hunk.reversed() for hunk in self.hunks)
        return FileDiff(self.path, hunks, creates=self.deletes, deletes=self.creates)

    @property
    def counts(self) -> tuple[int, int]:
        """How many lines it adds, and how many it removes."""
        markers = [marker for hunk in self.hunks for marker, _ in hunk.lines]
        return markers.count(ADD), markers.count(DROP)

    def render(self) -> bytes:
        """The diff in git's format, as `parse` reads it."""
        old = "/dev/null" if self.creates else f"a/{self.path}"
        new = "/dev/null" if self.deletes else f"b/{self.path}"
        text = f"diff --git a/{self.path} b/{self.path}\n"
        if self.creates or self.deletes:
            text += f"{'new' if self.creates else 'deleted'} file mode 100644\n"
        parts = [f"{text}--- {old}\n+++ {new}\n".encode()]
        for hunk in self.hunks:
            spans = []
            for start, other in [(hunk.old_start, ADD), (hunk.new_start, DROP)]:
                count = sum(marker != other for marker, _ in hunk.lines)
                spans.append(f"{start if count else max(start - 1, 0)},{count}")
            parts.append(f"@@ -{spans[0]} +{spans[1]} @@\n".encode())
            for marker, line in hunk.lines:
                is_cut = not line.endswith(b"\n")
                parts.append(
                    marker + line + b"\n\\ No newline at end of file\n" * is_cut
                )
        return b"".join(parts)

    def apply(self, content: bytes | None) -> Applied:
        """Apply the diff to a file's content, which is None for a missing file.

        Raises:
            Mismatch: If any hunk does not fit.
        """
        if self.creates and content is not None:
            raise Mismatch(f"{self.path} already exists")
        if not self.creates and content is None:
            raise Mismatch(f"{self.path} does not exist")
        content = content or b""
        bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        newline = (
            b"\r\n" if 2 * content.count(b"\r\n") > content.count(b"\n") else b"\n"
        )
        lines = split_lines(content[len(bom) :])
        # What hunks are matched against. None marks a line that an earlier hunk
        # has used, so that no two hunks overlap.
        keys: list[bytes | None] = [*split_lines(normalize(content))]
        offset = 0
        for hunk in self.hunks:
            before = [line for marker, line in hunk.lines if marker != ADD]
            start = _find(hunk, before, keys)
            if start is None:
                raise Mismatch(
                    f"{self.path} differs near line {hunk.old_start} "
                    "from what the patch expects"
                )
            offset += abs(start - max(hunk.new_start - 1, 0))
            span = slice(start, start + len(before))
            after = list(_rewrite(hunk, lines[span], newline))
            lines[span] = after
            keys[span] = [None] * len(after)
        if not self.deletes:
            return Applied(bom + b"".join(lines), offset)
        if lines:
            raise Mismatch(f"{self.path} holds more than the patch expects")
        return Applied(None, offset)


def normalize(text: bytes) -> bytes:
    """The text with LF line ends and no byte-order mark."""
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def split_lines(text: bytes) -> list[bytes]:
    """Split after each LF only. `splitlines` also splits at a lone CR."""
    return io.BytesIO(text).readlines()


def _find(hunk: Hunk, before: list[bytes], keys: list[bytes | None]) -> int | None:
    """The match nearest to the hunk's stated line; the later one on a tie."""
    last = len(keys) - len(before)
    # A hunk that was cut short by either end of the file must stay at that end.
    low = last if hunk.lines[-1][0] != KEEP else 0
    high = 0 if hunk.old_start <= 1 else last
    starts, wanted = range(max(low, 0), min(high, last) + 1), hunk.new_start - 1
    if wanted in starts and keys[wanted : wanted + len(before)] == before:
        return wanted
    matches = [
        start
        for start in starts
        if not before
        or (keys[start] == before[0] and keys[start : start + len(before)] == before)
    ]
    return min(matches, key=lambda start: (abs(start - wanted), -start), default=None)


def _rewrite(hunk: Hunk, matched: Sequence[bytes], newline: bytes) -> Iterator[bytes]:
    existing = iter(matched)
    for marker, line in hunk.lines:
        if marker == ADD:
            yield line.replace(b"\n", newline)
        elif marker == KEEP:
            yield next(existing)
        else:
            next(existing)


def parse(text: bytes) -> list[FileDiff]:
    """Parse the output of `git diff`.

    Raises:
        MalformedDiff: For a damaged diff, and for renames, modes and binary files.
    """
    preamble, *sections = re.split(rb"(?m)^diff --git ", normalize(text))
    if preamble.strip():
        raise MalformedDiff("it does not start with 'diff --git'")
    return [_parse_file(split_lines(section)) for section in sections]


def _parse_file(lines: list[bytes]) -> FileDiff:
    names = re.fullmatch(rb"a/(.+) b/\1\n", lines[0]) if lines else None
    if names is None:
        raise MalformedDiff("renamed files and quoted paths are not supported")
    path = names[1].decode(errors="replace")
    end = next((i for i, x in enumerate(lines) if x.startswith(b"@@")), len(lines))
    header = lines[1:end]
    for line in header:
        if not line.startswith((b"--- ", b"+++ ", *_IGNORED_HEADERS)):
            shown = line.strip().decode(errors="replace")
            raise MalformedDiff(f"{path}: unsupported line {shown!r}")
    creates = any(line.startswith(b"new file") for line in header)
    deletes = any(line.startswith(b"deleted file") for line in header)
    hunks = []
    while any(line.strip() for line in lines[end:]):
        hunk, end = _parse_hunk(path, lines, end)
        hunks.append(hunk)
    if not (hunks or creates or deletes):
        raise MalformedDiff(f"{path}: no changes")
    return FileDiff(path, tuple(hunks), creates, deletes)


def _parse_hunk(path: str, lines: list[bytes], at: int) -> tuple[Hunk, int]:
    """The hunk that starts at `lines[at]`, and the index after it."""
    header = _HUNK_HEADER.match(lines[at])
    if header is None:
        raise MalformedDiff(f"{path}: a hunk is longer than its '@@' line says")
    old_start, old_left, new_start, new_left = (int(n or 1) for n in header.groups())
    body = []
    at += 1
    while (old_left > 0 or new_left > 0) and at < len(lines):
        # Editors strip the space that marks an empty context line, and the
        # newline at the end of the patch file.
        raw = b" \n" if lines[at] == b"\n" else lines[at].removesuffix(b"\n") + b"\n"
        marker, line = raw[:1], raw[1:]
        if marker not in (KEEP, DROP, ADD):
            break
        old_left -= marker != ADD
        new_left -= marker != DROP
        at += 1
        if at < len(lines) and lines[at].startswith(b"\\"):  # "No newline at end"
            line = line[:-1]
            at += 1
        body.append((marker, line))
    if old_left or new_left or not body:
        raise MalformedDiff(f"{path}: the hunk at line {old_start} is incomplete")
    return Hunk(old_start, new_start, tuple(body)), at
