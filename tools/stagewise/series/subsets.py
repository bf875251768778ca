"""Rewrites a file's diffs so that they apply without some of those before them.

A diff's context may hold lines that an earlier patch added, although it does not rely
on that patch. So the diffs are first *woven*: each line that the file ever has is put
in one list, with the patches that add it and drop it. Any subset's diffs can be read
off that list. It needs no source, as the diffs' own context covers every change.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

from stagewise.errors import StagewiseError
from stagewise.series.diff import ADD, DROP, KEEP, FileDiff, Hunk

_CONTEXT = 3


@dataclass
class _Line:
    # Empty if no hunk shows it.
    text: bytes = b""
    added_by: str | None = None
    dropped_by: str | None = None


def keep_only(
    changes: Mapping[str, FileDiff], kept: Container[str]
) -> dict[str, FileDiff]:
    """The `kept` of one file's diffs, which are in order and by their patch's name."""
    names = [name for name in changes if name in kept]
    if names == list(changes)[: len(names)]:
        return {name: changes[name] for name in names}
    lines: list[_Line] = []
    for name, change in changes.items():
        lines = _weave(lines, name, change)
    applied: set[str | None] = {None}
    result = {}
    for name in names:
        marked = list(_mark(lines, name, applied, changes[name].path))
        result[name] = replace(changes[name], hunks=tuple(_hunks(marked)))
        applied.add(name)
    return result


def _weave(lines: list[_Line], name: str, change: FileDiff) -> list[_Line]:
    woven: list[_Line] = []
    rest, number = iter(lines), 1

    def next_present() -> _Line:
        for line in rest:
            woven.append(line)
            if line.dropped_by is None:
                return line
        woven.append(_Line())
        return woven[-1]

    for hunk in change.hunks:
        for _ in range(number, hunk.old_start):
            next_present()
        number = max(number, hunk.old_start)
        for marker, text in hunk.lines:
            if marker == ADD:
                woven.append(_Line(text, added_by=name))
                continue
            line, number = next_present(), number + 1
            if line.text not in (b"", text):
                raise _damaged(f"the line numbers of {name} in {change.path} are wrong")
            line.text, line.dropped_by = text, name if marker == DROP else None
    return [*woven, *rest]


def _mark(
    lines: list[_Line], name: str, applied: Container[str | None], path: str
) -> Iterator[tuple[bytes, bytes]]:
    """The whole file as one patch's diff, after the `applied` ones."""
    for line in lines:
        if line.added_by == name:
            yield ADD, line.text
        elif line.dropped_by == name:
            if line.added_by not in applied:
                raise _damaged(
                    f"{name} changes what {line.added_by} adds to {path}, but does "
                    "not require it"
                )
            yield DROP, line.text
        elif line.added_by in applied and not (
            line.dropped_by and line.dropped_by in applied
        ):
            yield KEEP, line.text


def _hunks(marked: list[tuple[bytes, bytes]]) -> Iterator[Hunk]:
    spans: list[range] = []
    for index in (i for i, (marker, _) in enumerate(marked) if marker != KEEP):
        start = max(index - _CONTEXT, 0)
        if spans and start <= spans[-1].stop:
            start = spans.pop().start
        spans.append(range(start, index + _CONTEXT + 1))
    markers = [marker for marker, _ in marked]
    for span in spans:
        old, new = (
            span.start + 1 - markers[: span.start].count(other) for other in (ADD, DROP)
        )
        yield Hunk(old, new, tuple(marked[span.start : span.stop]))


def _damaged(cause: str) -> StagewiseError:
    return StagewiseError(
        "bad-series",
        f"cannot leave patches out, as {cause}. Restore the series, or correct it "
        "with `stagewise edit` and `stagewise export`.",
    )
