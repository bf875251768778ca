"""What goes with exported patches: an order in which to send them, and an RFC."""

from collections.abc import Sequence
from pathlib import Path

from stagewise.maintain.upstream import RFC_LINES, added_lines
from stagewise.series import TRACKS, Patch, Series

# Upstream asks that a fix add fewer lines than this.
FIX_LINES = 250
RFC = "rfc-decode-pp.md"
_NEED_THE_RFC = {"nixl-pull-pp-consumer", "nixl-push-pp-consumer"}
_INTRODUCTION = f"""\
# A suggested order

The patches of round 1 require nothing. Send any other once those that it requires are
merged. The table goes by track, with the features and the plain fixes first, and then
by round. A fix should add fewer than {FIX_LINES} lines to `vllm/`, and a change of more
than {RFC_LINES} needs an RFC. Read any thread in the last column first, as it may
already have a pull request.
"""


def notes(home: Path, series: Series, patches: Sequence[Patch]) -> dict[str, str]:
    """The texts, by the names of their files."""
    texts = {"order.md": _order(patches)}
    rfc = home / "patches" / series.version / RFC
    if rfc.exists() and _NEED_THE_RFC.intersection(patch.name for patch in patches):
        texts[RFC] = rfc.read_text(encoding="utf-8")
    return texts


def _order(patches: Sequence[Patch]) -> str:
    def is_feature(patch: Patch) -> bool:
        return not patch.message.subject.startswith("[Bugfix]")

    def first(patch: Patch) -> str:
        if patch.name in _NEED_THE_RFC:
            return f"`{RFC}`"
        if added_lines(patch) > RFC_LINES:
            return "An RFC"
        is_long_fix = not is_feature(patch) and added_lines(patch) >= FIX_LINES
        return "Split it" if is_long_fix else ""

    rounds: dict[str, int] = {}
    for patch in patches:
        required = patch.message.items("Requires")
        rounds[patch.name] = 1 + max((rounds[name] for name in required), default=0)

    def place(patch: Patch) -> tuple[int, ...]:
        # A sealed series has no tracks.
        track = TRACKS.index(patch.message.fields.get("Track", TRACKS[0]))
        return track, rounds[patch.name], is_feature(patch), added_lines(patch)

    rows = [["Track", "Round", "Patch", "Lines", "Requires", "First", "Threads"]]
    rows.append(["---"] * len(rows[0]))
    for patch in sorted(patches, key=place):
        rows.append(
            [
                patch.message.fields.get("Track", ""),
                str(rounds[patch.name]),
                f"`{patch.name}`",
                str(added_lines(patch)),
                ", ".join(patch.message.items("Requires")),
                first(patch),
                ", ".join(patch.message.items("Upstream")),
            ]
        )
    return "\n".join([_INTRODUCTION, *(f"| {' | '.join(row)} |" for row in rows), ""])
