"""`stagewise edit` and `stagewise export`, on a small series."""

import shutil
import subprocess

import pytest

from stagewise.errors import StagewiseError
from stagewise.maintain import workbench
from stagewise.series import load_series
from tests.applier import samples
from tests.applier.samples import PATCHED, read, snapshot, write

MESSAGE = """\
[Core] Add more

It was missing.

Bug: none
Requires: second
Test: t
Remove-When: Upstream has
  it too.
Patch: third
"""


@pytest.fixture
def home(tmp_path):
    return write(tmp_path / "home", samples.SERIES)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "vllm-0.35.0", samples.SOURCE)


@pytest.fixture
def work(home, source, tmp_path):
    workbench.lay_out(home, source, tmp_path / "work", None)
    workbench.export(home, tmp_path / "work")
    return tmp_path / "work"


def git(work, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *args], cwd=work, text=True)


def commit(work, files, message=MESSAGE):
    write(work, files)
    git(work, "add", "--all")
    git(work, "commit", "-qm", message)


def test_one_commit_per_patch_and_a_stable_export(home, source, work, tmp_path):
    assert read(work, PATCHED) == PATCHED
    assert git(work, "rev-list", "--count", "upstream..") == "2\n"

    sdist = shutil.make_archive(tmp_path / "sdist", "gztar", tmp_path, source.name)
    again = tmp_path / "again"
    workbench.lay_out(home, tmp_path / sdist, again, None)
    assert git(again, "rev-parse", "HEAD") == git(work, "rev-parse", "HEAD")
    for setting in ["diff.noprefix", "diff.suppressBlankEmpty", "color.ui"]:
        git(again, "config", setting, "true")
    assert workbench.export(home, again, check=True) == []


def test_a_new_commit_becomes_a_patch_and_overlay_files(home, work):
    commit(work, {"vllm/more.py": "x = 1\n", "tests/test_more.py": "y = 1\n"})
    before = snapshot(home)
    stale = [
        "overlay/vllm/more.py",
        "patches/0.35.0/series",
        "patches/0.35.0/third.patch",
    ]
    assert workbench.export(home, work, check=True) == stale
    assert snapshot(home) == before

    assert workbench.export(home, work) == stale
    third = load_series(home, "0.35.0").patches[-1]
    assert third.message.fields["Overlay"] == "vllm/more.py"
    assert third.message.fields["Remove-When"] == "Upstream has it too."
    assert [change.path for change in third.diffs] == [
        "tests/test_more.py",
        "vllm/more.py",
    ]
    assert [
        p.name for p in load_series(home, "0.35.0").without(["second"]).patches
    ] == ["first"]


def test_a_dropped_commit_takes_its_files_along(home, work):
    git(work, "reset", "-q", "--hard", "HEAD^")
    workbench.export(home, work)
    left = sorted(path.name for path in home.rglob("*") if path.is_file())
    assert left == ["first.patch", "series"]


def test_exporting_the_newest_series_seals_the_one_before(home, work):
    shutil.copytree(home / "patches/0.35.0", home / "patches/0.34.0")
    before = load_series(home, "0.34.0")
    git(work, "reset", "-q", "--hard", "HEAD^")
    workbench.export(home, work)
    assert not (home / "overlay/vllm/new/deep/helper.py").exists()
    assert load_series(home, "0.34.0") == before


def test_a_fix_to_a_sealed_series_leaves_the_newest_alone(home, work):
    shutil.copytree(home / "patches/0.35.0", home / "patches/0.36.0")
    newest = load_series(home, "0.36.0")
    write(work, {"vllm/new/deep/helper.py": "fixed = 1\n"})
    git(work, "commit", "-qa", "--amend", "--no-edit")
    helper = "patches/0.35.0/overlay/vllm/new/deep/helper.py"
    assert workbench.export(home, work) == [helper]
    fixed = load_series(home, "0.35.0").patches[-1].diffs[-1]
    assert fixed.apply(None).content == b"fixed = 1\n"
    assert load_series(home, "0.36.0") == newest


def test_a_patch_with_old_line_numbers_is_stale(home, work):
    first = home / "patches/0.35.0/first.patch"
    first.write_text(first.read_text().replace("@@ -8,7 +8,7", "@@ -5,7 +5,7"))
    assert workbench.export(home, work, check=True) == ["patches/0.35.0/first.patch"]


@pytest.mark.parametrize(
    ("files", "message", "says"),
    [
        ({"vllm/core.py": ""}, MESSAGE.replace("Test: t\n", ""), "lacks Test"),
        ({"vllm/core.py": ""}, "Quick fix", "has no name of its own"),
        ({"vllm/core.py": ""}, MESSAGE.replace("third", "first"), "no name of its own"),
        ({"vllm/core.py": ""}, MESSAGE.replace("second", "fourth"), "requires fourth"),
        ({"vllm/core.py": "\0"}, MESSAGE, "Change text only"),
        ({"vllm/new/deep/helper.py": ""}, MESSAGE, "which an earlier commit adds"),
    ],
)
def test_a_commit_that_cannot_be_a_patch(home, work, files, message, says):
    commit(work, files, message)
    before = snapshot(home)
    with pytest.raises(StagewiseError, match=says):
        workbench.export(home, work)
    assert snapshot(home) == before


def test_work_is_never_lost(home, source, work):
    write(work, {"vllm/core.py": "unsaved = 1\n"})
    with pytest.raises(StagewiseError, match="uncommitted"):
        workbench.export(home, work)
    with pytest.raises(StagewiseError, match="already exists"):
        workbench.lay_out(home, source, work, None)
    assert (work / "vllm/core.py").read_text() == "unsaved = 1\n"


def test_a_file_that_is_no_sdist(home, source, tmp_path):
    with pytest.raises(StagewiseError, match="not a whole vLLM sdist"):
        workbench.lay_out(home, source / "PKG-INFO", tmp_path / "work", None)
    assert not (tmp_path / "work").exists()
