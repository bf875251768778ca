"""Reverting, beside users' edits and pip's reinstalls."""

import compileall
import json
import shutil
from pathlib import Path

import pytest

from tests.applier import samples
from tests.applier.samples import CORE, CORE_2, PATCHED, read, snapshot, write

RECORD = "vllm/.stagewise/record.json"


def test_restores_the_exact_tree(release, checkout):
    before = snapshot(checkout)
    release.succeed(checkout)
    compileall.compile_dir(checkout / "vllm/new", quiet=1)
    release.succeed(checkout, "--revert")
    assert snapshot(checkout) == before
    assert release.succeed(checkout, "--revert")["files"] == []


def test_an_edit_made_before_patching_survives(release, site):
    write(site, {"vllm/core.py": CORE + "mine = 1\n"})
    before = snapshot(site)
    release.succeed(site)
    release.succeed(site, "--revert")
    assert snapshot(site) == before


def test_an_edit_made_after_patching_survives(release, make_release, site):
    release.succeed(site)
    write(site, {"vllm/core.py": "mine = 1\n" + CORE_2})
    assert release.succeed(site)["files"] == []
    make_release("newer", samples.NEXT_SERIES).succeed(site)
    assert (site / "vllm/core.py").read_text() == "mine = 1\n" + samples.CORE_NEXT

    write(site, {"vllm/core.py": "mine = 1\n" + samples.CORE_NEXT + "more = 2\n"})
    assert release.succeed(site, "--revert")["notes"] == [
        "Your own edit to vllm/core.py is kept."
    ]
    assert (site / "vllm/core.py").read_text() == "mine = 1\n" + CORE + "more = 2\n"


@pytest.mark.parametrize(
    "edit",
    [
        {"vllm/core.py": CORE_2.replace("'second'", "'mine'")},
        {"vllm/new/deep/helper.py": samples.HELPER + "mine = 1\n"},
    ],
)
def test_an_edit_to_our_lines_stops_everything(release, site, edit):
    release.succeed(site)
    write(site, edit)
    for args in [(), ("--revert",)]:
        release.refuse(site, *args, code="edited", says=next(iter(edit)))
    assert release.states(site)["second"] == "conflicting"
    assert release.json(site, "--status")["digest"] is None


def test_a_user_s_file_in_our_folder_survives(release, site):
    release.succeed(site)
    write(site, {"vllm/new/mine.py": "mine = 1\n"})
    release.succeed(site, "--revert")
    assert [path.name for path in (site / "vllm/new").iterdir()] == ["mine.py"]


def test_a_reinstall_is_noticed_and_repaired(release, install):
    site = install()
    release.succeed(site)
    install()
    status = release.json(site, "--status")
    assert (status["ok"], status["digest"]) == (False, None)
    assert "reinstalled" in status["notes"][0]
    assert set(release.states(site).values()) == {"absent"}
    release.succeed(site)
    assert read(site, PATCHED) == PATCHED


@pytest.mark.parametrize("core", ["rewritten = 1\n", CORE_2], ids=["new", "merged"])
def test_revert_leaves_a_newer_vllm_as_it_is(release, install, core):
    site = install()
    release.succeed(site)
    newer = samples.PACKAGE | {"vllm/core.py": core}
    install(newer, "0.36.0")
    release.refuse(site, code="unsupported-version", says="vLLM 0.36.0")
    assert "reinstalled" in release.succeed(site, "--revert")["notes"][0]
    assert read(site, newer) == newer
    assert not (site / "vllm/new").exists()


def test_a_checkout_that_was_reset_and_moved_on_reverts(release, checkout):
    release.succeed(checkout)
    later = samples.SOURCE | {"vllm/core.py": CORE.replace("core_9 = 9", "moved = 9")}
    write(checkout, later)
    release.succeed(checkout, "--revert")
    assert read(checkout, later) == later
    assert not (checkout / "vllm/new").exists()


def test_no_digest_once_merged_changes_are_gone(release, checkout):
    release.succeed(write(checkout, PATCHED))
    write(checkout, samples.SOURCE)
    assert release.json(checkout, "--status")["digest"] is None


def test_revert_clears_up_after_an_uninstall(release, site):
    release.succeed(site)
    for path in [*samples.PACKAGE, "vllm/_version.py"]:
        (site / path).unlink()
    release.refuse(site, code="no-vllm", says="uninstalled")
    release.succeed(site, "--revert")
    assert not [path for path in (site / "vllm").rglob("*") if path.is_file()]


def test_a_record_of_format_1_still_reverts(release, site):
    """The stored file was written by stagewise 0.1.0. Never regenerate it."""
    stock = snapshot(site)
    write(site, PATCHED | {RECORD: ""})
    shutil.copy(Path(__file__).with_name("record-format-1.json"), site / RECORD)
    release.succeed(site, "--revert")
    assert snapshot(site) == stock


@pytest.mark.parametrize(
    ("change", "code", "says"),
    [
        ({"format": 99}, "newer-record", "Upgrade stagewise"),
        ({"files": 3}, "bad-record", "is damaged"),
        (
            {"files": [{"path": "vllm/x", "original": "!", "patched": 1}]},
            "bad-record",
            "is",
        ),
        (
            {"files": [{"path": "../x", "original": None, "patched": None}]},
            "bad-record",
            "is",
        ),
    ],
)
def test_an_unreadable_record_is_refused(release, site, change, code, says):
    release.succeed(site)
    write(site, {RECORD: json.dumps(json.loads((site / RECORD).read_text()) | change)})
    release.refuse(site, "--revert", code=code, says=says)
