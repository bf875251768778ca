"""Applying, and what `--status` says."""

import os
import py_compile
import re
import subprocess
import sys
import venv

import pytest

from tests.applier import samples
from tests.applier.samples import CORE, CORE_1, PATCHED, read, snapshot, write

BOTH = ("first", "second")


def test_applies_and_reports(release, site):
    before = release.json(site, "--status")
    assert release.run(site, "--status").returncode == 3
    assert (release.states(site), before["digest"]) == (
        dict.fromkeys(BOTH, "absent"),
        None,
    )

    applied = release.succeed(site)
    assert read(site, PATCHED) == PATCHED
    assert sorted(applied["files"]) == sorted(PATCHED)
    assert release.states(site) == dict.fromkeys(BOTH, "applied")
    assert release.succeed(site, "--status")["digest"] == before["series_digest"]
    assert (
        f"Patch set digest: {applied['digest']}" in release.run(site, "--status").stdout
    )


def test_a_second_run_changes_nothing(release, site):
    def identities():
        return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in site.rglob("*")}

    release.succeed(site)
    before = identities()
    assert release.succeed(site)["files"] == []
    assert identities() == before


def test_dry_run_lists_the_files_and_writes_nothing(release, site):
    before = snapshot(site)
    assert sorted(release.succeed(site, "--dry-run")["files"]) == sorted(PATCHED)
    assert snapshot(site) == before


@pytest.mark.parametrize("suffix", ["", "/vllm", "/vllm/", "/vllm/v1/.."])
def test_a_source_tree_gets_the_test_hunks(release, checkout, suffix):
    release.succeed(f"{checkout}{suffix}")
    wanted = PATCHED | {"tests/test_core.py": samples.TEST_2}
    assert read(checkout, wanted) == wanted


def test_another_package_s_tests_are_left_alone(release, site, checkout):
    write(site, {"tests/test_core.py": samples.TEST, "setup.py": ""})
    assert release.succeed(site)["digest"] == release.succeed(checkout)["digest"]
    assert (site / "tests/test_core.py").read_text() == samples.TEST


def test_the_default_is_this_python_s_vllm_and_it_is_not_imported(release, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    assert release.json(python=python)["error"]["code"] == "no-vllm"
    site = next(tmp_path.glob("env/lib/python*/site-packages"))
    write(
        site, samples.PACKAGE | {"vllm-0.35.0.dist-info/METADATA": "Version: 0.35.0\n"}
    )
    assert release.json(python=python, env={"PATH": ""})["ok"]
    assert read(site, PATCHED) == PATCHED


def test_a_build_for_another_cuda_is_the_same_release(release, install):
    assert release.succeed(install(version="0.35.0+cu129"))["series"] == "0.35.0"


def test_a_tree_between_releases_needs_the_option_once(release, install):
    site = install(version="0.35.1.dev7+g1234")
    release.refuse(site, code="unsupported-version", says="supported: 0.35.0")
    release.succeed(site, "--vllm", "v0.35.0")
    assert release.states(site) == dict.fromkeys(BOTH, "applied")


@pytest.mark.parametrize("packed", [False, True])
def test_a_fresh_checkout_is_known_by_its_tag(release, checkout, packed):
    def git(*args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        subprocess.run(["git", "-C", checkout, *identity, *args], check=True)

    (checkout / "PKG-INFO").unlink()
    git("init", "-q")
    git("commit", "-qm", "release", "--allow-empty")
    release.refuse(checkout, code="unknown-version", says="Pass --vllm VERSION")
    git("tag", "v0.35.0", *(["-m", "annotated"] if packed else []))
    git("checkout", "-q", "v0.35.0")
    if packed:
        git("pack-refs", "--all")
    assert release.succeed(checkout)["vllm_version"] == "0.35.0"


def test_offsets_are_fine(release, site):
    write(site, {"vllm/core.py": "import os\n" * 9 + CORE})
    release.succeed(site)
    assert (site / "vllm/core.py").read_text() == "import os\n" * 9 + samples.CORE_2


def test_one_changed_context_line_is_a_conflict(release, site):
    write(site, {"vllm/v1/worker.py": samples.WORKER.replace("_17 = 17", "_17  = 17")})
    for args in [(), ("--dry-run",)]:
        release.refuse(
            site, *args, code="conflict", says="second does not fit: vllm/v1/"
        )
    assert release.states(site) == {"first": "absent", "second": "conflicting"}
    assert release.run(site, "--status").returncode == 1


def test_a_foreign_file_at_an_overlay_path_is_a_conflict(release, site):
    write(site, {"vllm/new/deep/helper.py": "mine = 1\n"})
    release.refuse(site, code="conflict", says="helper.py already exists")


@pytest.mark.parametrize(
    ("merged", "states"),
    [({"vllm/core.py": CORE_1}, ("upstream", "applied")), (PATCHED, ("upstream",) * 2)],
)
def test_what_upstream_has_merged_is_skipped_and_kept(release, install, merged, states):
    site = install(samples.PACKAGE | merged)
    before = snapshot(site)
    release.succeed(site)
    assert read(site, PATCHED) == PATCHED
    assert release.states(site) == dict(zip(BOTH, states))
    assert re.search("already upstream +first", release.run(site, "--status").stdout)
    release.succeed(site, "--revert")
    assert snapshot(site) == before


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_crlf_files_stay_crlf(release, site, mark):
    write(site, {"vllm/core.py": mark + CORE.replace("\n", "\r\n")})
    before = snapshot(site)
    release.succeed(site)
    wanted = mark + samples.CORE_2.replace("\n", "\r\n")
    assert read(site, ["vllm/core.py"]) == {"vllm/core.py": wanted}
    assert release.succeed(site)["files"] == []
    release.succeed(site, "--revert")
    assert snapshot(site) == before


def test_a_series_saved_on_windows_is_the_same_series(release, make_release, site):
    files = samples.SERIES | {
        "patches/0.35.0/series": "# in order\n\n  first.patch  # why\nsecond.patch"
    }
    saved = {
        path: "\ufeff" + text.replace("\n", "\r\n") for path, text in files.items()
    }
    digest = make_release("windows", saved).succeed(site)["digest"]
    assert read(site, PATCHED) == PATCHED
    assert release.succeed(site, "--status")["digest"] == digest


def test_hard_links_modes_and_bytecode(release, site, tmp_path):
    core = site / "vllm/core.py"
    core.chmod(0o755)
    os.link(core, tmp_path / "uv-cache")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(core, invalidation_mode=unchecked)
    assert release.json(site, umask=0o077)["ok"]

    assert (tmp_path / "uv-cache").read_text() == CORE
    modes = {path: mode for path, (mode, _) in snapshot(site / "vllm").items()}
    assert modes["core.py"] == 0o755
    assert all(mode & 0o004 for mode in modes.values()), "others must be able to read"
    code = "import core; print(core.core_10)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=core.parent)
    assert output == b"first\n"


def test_a_newer_release_upgrades_the_tree(release, make_release, site):
    stock = snapshot(site)
    old = release.succeed(site)["digest"]
    newer = make_release("newer", samples.NEXT_SERIES)
    status = newer.json(site, "--status")
    assert (status["ok"], status["digest"]) == (False, old)

    assert newer.succeed(site)["digest"] != old
    wanted = {"vllm/core.py": samples.CORE_NEXT, "vllm/v1/worker.py": samples.WORKER}
    assert read(site, wanted) == wanted
    assert not (site / "vllm/new").exists()
    release.succeed(site, "--revert")
    assert snapshot(site) == stock
