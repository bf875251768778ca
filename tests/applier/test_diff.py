"""The diff engine agrees with `git apply`."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st

from stagewise.series import diff

# Few distinct lines make hunks fit in several places; some look like diff syntax.
LINES = st.sampled_from(
    [
        b"a\n",
        b"b\n",
        b"c\n",
        b"\n",
        b" a\n",
        b"-- x\n",
        b"@@ -1 +1 @@\n",
        b"\xff\x0c\r.\n",
    ]
)


@st.composite
def edits(draw, lines, most):
    lines = list(lines)
    for _ in range(draw(st.integers(0, most))):
        at = draw(st.integers(0, len(lines)))
        lines[at : at + draw(st.integers(0, 2))] = draw(st.lists(LINES, max_size=3))
    return lines


@st.composite
def versions(draw):
    """A file, a changed one to make a patch from, and a drifted one to patch."""
    old = draw(st.lists(LINES, max_size=12)) * draw(st.integers(1, 4))
    old = draw(edits(old, 4))
    new, drifted = draw(edits(old, 4)), draw(edits(old, 2))
    old_end, new_end = (draw(st.sampled_from([b"", b"", b"no newline"])) for _ in "ab")
    assume((old, old_end) != (new, new_end))
    return b"".join(old) + old_end, b"".join(new) + new_end, b"".join(drifted) + old_end


def git(folder, *args, **options):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(
        ["git", *args], cwd=folder, env=env, capture_output=True, **options
    )


def git_diff(old, new):
    with tempfile.TemporaryDirectory() as folder:
        for side, content in [("a", old), ("b", new)]:
            Path(folder, side).mkdir()
            if content is not None:
                Path(folder, side, "f").write_bytes(content)
        patch = git(
            folder, "diff", "--no-index", "--no-prefix", "--text", "a", "b"
        ).stdout
    return b"diff --git a/f b/f\n" + patch.partition(b"\n")[2]


def git_apply(patch, content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "f").write_bytes(content)
        status = git(folder, "apply", "--whitespace=nowarn", input=patch).returncode
        return "mismatch" if status else Path(folder, "f").read_bytes()


def our_apply(patch, content):
    (change,) = diff.parse(patch)
    try:
        return change.apply(content).content
    except diff.Mismatch:
        return "mismatch"


@settings(max_examples=500)
@given(versions())
def test_same_result_or_same_refusal_as_git(files):
    old, new, drifted = files
    patch = git_diff(old, new)
    assert our_apply(patch, old) == new
    wanted = git_apply(patch, drifted)
    event("refused" if wanted == "mismatch" else "applied")
    assert our_apply(patch, drifted) == wanted


@given(versions())
def test_crlf_gives_the_same_text(files):
    old, new, _ = files
    assume(b"\n" in old)
    patch = git_diff(old, new)
    assert our_apply(patch, old.replace(b"\n", b"\r\n")) == new.replace(b"\n", b"\r\n")
    assert our_apply(patch.replace(b"\n", b"\r\n"), old) == new


@given(versions())
def test_a_computed_diff_goes_both_ways(files):
    old, new, _ = files
    change = diff.FileDiff.between("f", old, new)
    assert change.apply(old).content == new
    assert change.reversed().apply(new).content == old


@pytest.mark.parametrize("content", [b"a\nb\n", b"no newline", b""])
def test_creating_and_deleting(content):
    assert our_apply(git_diff(None, content), None) == content
    assert our_apply(git_diff(None, content), b"other\n") == "mismatch"
    assert our_apply(git_diff(content, None), content) is None
    assert our_apply(git_diff(content, None), content + b"more\n") == "mismatch"
