"""Each refusal is one clear line, a non-zero exit and an untouched tree."""

import subprocess

import pytest

from tests.applier import samples
from tests.applier.samples import CORE, CORE_1, snapshot, write

FIRST = "patches/0.35.0/first.patch"


def test_no_vllm(release, tmp_path):
    write(tmp_path, {"other/__init__.py": ""})
    release.refuse(tmp_path / "other", code="no-vllm", says="no vLLM at")
    release.refuse(tmp_path / "missing", code="no-vllm", says="no folder")
    release.refuse(tmp_path / "other/__init__.py", code="no-vllm", says="no vLLM at")
    assert release.json("~nobody-by-this-name/vllm")["error"]["code"] == "no-vllm"


def test_output_that_cannot_be_written(release, site):
    with open("/dev/full", "w") as full:
        command = release.command(site, "--status")
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    (line,) = result.stderr.splitlines()
    assert "cannot print the result" in line


@pytest.mark.parametrize("version", ["0.34.0", "../patches/0.35.0"])
def test_no_such_series(release, site, version):
    release.refuse(site, "--vllm", version, code="unsupported-version", says=version)


@pytest.mark.parametrize(
    ("version", "says"),
    [
        *(
            (old, "Move to vLLM 0.10.2,")
            for old in ("0.8.5.post1", "0.9.2", "0.10.1.1")
        ),
        ("0.11.0+cu129", "Move to vLLM 0.35.0, or back to 0.10.2, the nearest,"),
        ("0.30.0", "Move to vLLM 0.35.0, the nearest,"),
        ("0.35.1", "Move to vLLM 0.35.0, the nearest,"),
        ("0.36.0", "Move to vLLM 0.35.0, the nearest,"),
        ("1.0.0", "Move to vLLM 0.35.0, the nearest,"),
        ("dev", "Install a supported release"),
    ],
)
def test_which_release_to_move_to(make_release, install, version, says):
    older = {k.replace("0.35.0", "0.10.2"): v for k, v in samples.SERIES.items()}
    both = make_release("both", samples.SERIES | older)
    both.refuse(install(version=version), code="unsupported-version", says=says)


@pytest.mark.parametrize("folder", ["vllm", "vllm/v1"])
def test_read_only_tree(release, site, unprivileged, folder):
    (site / folder).chmod(0o555)
    for args in [(), ("--dry-run",)]:
        release.refuse(site, *args, code="read-only", says=folder, **unprivileged)
    assert release.run(site, "--status", **unprivileged).returncode == 3


def test_a_patched_read_only_tree_needs_no_write(release, site, unprivileged):
    release.succeed(site)
    (site / "vllm").chmod(0o555)
    assert release.json(site, **unprivileged)["ok"]


@pytest.mark.parametrize(
    "path",
    [
        "../x.py",
        "vllm/../../x.py",
        "/x.py",
        ".git/config",
        "vllm/.stagewise/record.json",
    ],
)
@pytest.mark.parametrize("where", ["hunk", "overlay"])
def test_no_path_leaves_the_tree(make_release, checkout, path, where):
    if where == "hunk":
        patch = samples.patch((path, CORE, CORE_1))
    else:
        patch = samples.patch(overlay=path)
    release = make_release("bad", samples.SERIES | {FIRST: patch})
    release.refuse(checkout, code="bad-series", says="is not inside the vLLM tree")


def test_no_link_leads_out_of_the_tree(release, site, tmp_path):
    outside = (site / "vllm/v1").rename(tmp_path / "outside")
    (site / "vllm/v1").symlink_to(outside)
    before = snapshot(outside)
    release.refuse(site, code="unsafe-path", says="symbolic link")
    assert snapshot(outside) == before


def test_a_linked_file_is_replaced_and_not_written_through(release, site, tmp_path):
    cached = (site / "vllm/core.py").rename(tmp_path / "cached.py")
    (site / "vllm/core.py").symlink_to(cached)
    release.succeed(site)
    assert cached.read_text() == CORE


@pytest.mark.parametrize(
    ("path", "old", "new", "says"),
    [
        (FIRST, "Test: t\n", "", "its header lacks Test"),
        (FIRST, "Remove-When: Fixed.", "Remove-When:", "its header lacks Remove-When"),
        (FIRST, "It was broken.\n\n", "", "its header lacks a description"),
        (FIRST, "Subject: ", "", "does not start with 'Subject:'"),
        (FIRST, " core_13 = 13\n", "", "is incomplete"),
        (FIRST, " core_13 = 13\n", " core_13 = 13\n+lost\n", "longer than"),
        (FIRST, "--- a/", "old mode 100644\n--- a/", "unsupported line"),
        (FIRST, "Overlay: none", "Overlay: vllm/lost.py", "lost.py: No such file"),
        ("patches/0.35.0/series", "second", "first", "lists first.patch twice"),
        ("patches/0.35.0/series", "second", "../second", "is not the name of a patch"),
    ],
)
def test_a_damaged_series(make_release, site, path, old, new, says):
    files = samples.SERIES | {path: samples.SERIES[path].replace(old, new)}
    make_release("bad", files).refuse(site, code="bad-series", says=says)
