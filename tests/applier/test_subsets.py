"""A patch applies without the earlier ones that it does not require."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.errors import StagewiseError
from stagewise.series.diff import FileDiff
from stagewise.series.subsets import keep_only

NAMES = "abcd"
OWNERS = st.sampled_from(NAMES)
# Each line is stock's, or one patch adds it, or one patch drops it.
LINES = st.lists(
    st.one_of(
        *[st.just(("", ""))] * 4,
        st.tuples(OWNERS, st.just("")),
        st.tuples(st.just(""), OWNERS),
    ),
    max_size=60,
)


def text(lines, applied):
    return b"".join(
        b"%d\n" % number
        for number, (adds, drops) in enumerate(lines)
        if adds in applied and not (drops and drops in applied)
    )


def diffs(lines):
    steps = {
        name: FileDiff.between("f", text(lines, NAMES[:i]), text(lines, NAMES[: i + 1]))
        for i, name in enumerate(NAMES)
    }
    return {name: change for name, change in steps.items() if change.hunks}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(LINES, st.sets(OWNERS))
def test_any_subset_gives_just_its_own_changes(lines, kept):
    content = text(lines, "")
    for change in keep_only(diffs(lines), kept).values():
        applied = change.apply(content)
        assert applied.offset == 0
        content = applied.content
    wanted = text(lines, {"", *kept})
    # A diff does not say on which side of a line that has gone it inserts.
    assert sorted(content.split()) == sorted(wanted.split())
    if not any(drops and drops not in kept for _, drops in lines):
        assert content == wanted


def test_a_patch_that_changes_anothers_line_must_require_it():
    with pytest.raises(StagewiseError, match="b changes what a adds to f"):
        keep_only(diffs([("", ""), ("a", "b")]), {"b"})


def test_wrong_line_numbers_are_not_guessed_at():
    changes = {
        "a": FileDiff.between("f", b"1\n", b"1\n2\n"),
        "b": FileDiff.between("f", b"other\n", b"other\n3\n"),
    }
    with pytest.raises(StagewiseError, match="line numbers of b in f"):
        keep_only(changes, {"b"})
