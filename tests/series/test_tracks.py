"""The newest series has its features first, and each patch needs few others."""

import subprocess
import sys

from stagewise.maintain.upstream import added_lines
from stagewise.series import TRACKS
from testbed.setup import provision, trees

SERIES = trees.series()
TRACK = {p.name: TRACKS.index(p.message.fields["Track"]) for p in SERIES.patches}


def test_the_patches_are_in_the_order_of_their_tracks():
    assert [*TRACK.values()] == sorted(TRACK.values())
    assert set(TRACK.values()) == set(range(len(TRACKS)))


def test_no_feature_or_fix_requires_a_guard():
    first = TRACKS.index("faults")
    early = [name for name in TRACK if TRACK[name] < first]
    assert SERIES.requirements(early) == set(early)


def test_the_headline_patch_stands_alone():
    (patch,) = SERIES.only(["nixl-pull-pp-consumer"]).patches
    assert added_lines(patch) < 150


def test_the_cuts_need_few_patches():
    assert len(SERIES.requirements(["nixl-block-cuts"])) <= 20


def files_of(series):
    files = {}
    for change in (change for patch in series.patches for change in patch.diffs):
        if change.path not in files:
            stock = provision.source() / change.path
            files[change.path] = stock.read_bytes() if stock.exists() else None
        files[change.path] = change.apply(files[change.path]).content
    return {(path, text) for path, text in files.items() if path.endswith(".py")}


def test_each_subset_is_whole_and_well_formed(tmp_path):
    """No line lands inside a statement, or uses a name, that is left out."""
    first = {}
    for name in TRACK:
        for how in ("only", "without"):
            for file in files_of(getattr(SERIES, how)([name])):
                first.setdefault(file, f"{how}-{name}")
    for (path, text), subset in first.items():
        (tmp_path / subset / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / subset / path).write_bytes(text)
    ruff = [sys.executable, "-m", "ruff"]
    for check in ("check --select=F401,F811,F821,F841", "format --check"):
        command = [*ruff, *check.split(), "--isolated", "--no-cache", tmp_path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert not result.returncode, result.stdout + result.stderr
