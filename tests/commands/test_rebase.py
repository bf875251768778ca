"""`stagewise rebase`, on a small series and on a real release."""

import subprocess

import pytest

from stagewise.maintain import export_command, rebase_command
from stagewise.series import load_series
from testbed.setup import provision
from tests.applier import samples
from tests.applier.samples import PATCHED, read, write

CORE = samples.SOURCE["vllm/core.py"]


@pytest.fixture
def carry(stagewise, tmp_path, monkeypatch):
    home = write(tmp_path / "home", samples.SERIES)
    for module in (rebase_command, export_command):
        monkeypatch.setattr(module, "default_home", lambda: home)

    def carry(changes, whole=False):
        newer = {p: t.replace("0.35.0", "0.36.0") for p, t in samples.SOURCE.items()}
        sources = ["--source", write(tmp_path / "old", samples.SOURCE)]
        sources += ["--onto-source", write(tmp_path / "new", newer | changes)]
        status, report = stagewise(
            "rebase", "--onto=0.36.0", "--out", tmp_path / "work", *sources
        )
        if whole:
            return status, report
        return status, {p["name"]: (p["state"], *p["files"]) for p in report["patches"]}

    return carry


def test_clean(carry, stagewise, tmp_path):
    moved = {"vllm/core.py": f"new = 1\n{CORE}"}
    assert carry(moved) == (0, {"first": ("clean",), "second": ("clean",)})
    assert (
        read(tmp_path / "work", moved)["vllm/core.py"]
        == f"new = 1\n{PATCHED['vllm/core.py']}"
    )
    assert stagewise("export", tmp_path / "work")[0] == 0
    assert len(load_series(tmp_path / "home", "0.36.0").patches) == 2


def test_already_upstream(carry):
    status, states = carry({"vllm/core.py": samples.CORE_1})
    assert (status, states) == (0, {"first": ("upstream",), "second": ("clean",)})


def test_a_conflict_is_left_to_finish_by_hand(carry, stagewise, tmp_path):
    lines = zip(CORE.splitlines(), PATCHED["vllm/core.py"].splitlines())
    changed = next(old for old, new in lines if old != new)
    status, states = carry({"vllm/core.py": CORE.replace(changed, "theirs = 1")})
    assert status == 3
    assert states == {"first": ("conflict", "vllm/core.py"), "second": ("clean",)}

    work = tmp_path / "work"
    assert "theirs = 1\n=======" in (work / "vllm/core.py").read_text()
    assert stagewise("export", work)[0] == 1
    git = [
        "git",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@localhost",
        "-c",
        "core.editor=true",
    ]
    for args in ["checkout --theirs vllm/core.py", "add --update", "rebase --continue"]:
        subprocess.run([*git, *args.split()], cwd=work, check=True)
    assert read(work, PATCHED) == PATCHED
    assert stagewise("export", work)[0] == 0


def test_refusals(stagewise, tmp_path):
    def code(*args):
        return stagewise("rebase", "--out", tmp_path / "work", *args)[1]["error"][
            "code"
        ]

    assert code("--onto", "../x") == "bad-version"
    (junk := tmp_path / "junk").write_text("junk")
    assert code("--onto=1", "--source", junk, "--onto-source", junk) == "bad-source"
    write(tmp_path / "work", {"mine": ""})
    assert code("--onto=0.34.0") == "not-empty"


def test_regions_are_counted(carry):
    theirs = {
        "vllm/core.py": CORE.replace("core_10 = 10", "core_10 = 'theirs'"),
        "vllm/v1/worker.py": samples.WORKER.replace("= 20\n", "= 'theirs'\n"),
    }
    report = carry(theirs, whole=True)[1]
    assert report["regions"] == sum(p["regions"] for p in report["patches"]) == 2


BASE = "LIMIT = 1\nclass Base:\n    def hook(self): ...\nclass Child(Base): ...\n"
HELPER = """\
from vllm import base
from vllm.base import Child

class Ours(Child):
    def hook(self): return base.LIMIT
    def own(self): ...
"""


@pytest.mark.parametrize(
    ("changes", "gone"),
    [
        ({"vllm/base.py": BASE}, []),
        ({"vllm/base.py": BASE.replace("hook", "renamed")}, ["Child.hook"]),
        ({"vllm/base.py": BASE.replace("LIMIT", "MOST")}, ["LIMIT"]),
        ({"vllm/base.py": BASE.replace("Child", "Kid")}, ["Child", "Child.hook"]),
        (
            {
                "vllm/base.py": "from .moved import LIMIT, Child\n",
                "vllm/moved.py": BASE,
            },
            [],
        ),
    ],
    ids=["kept", "method", "constant", "class", "re-exported"],
)
def test_names_that_are_gone(carry, tmp_path, changes, gone):
    write(tmp_path / "home", {"overlay/vllm/new/deep/helper.py": HELPER})
    write(tmp_path / "old", {"vllm/base.py": BASE})
    status, report = carry(changes, whole=True)
    assert status == (3 if gone else 0)
    assert [(p["state"], p["gone"]) for p in report["patches"]] == [
        ("clean", []),
        ("clean", [f"vllm.base.{name}" for name in gone]),
    ]


@pytest.mark.slow
def test_the_sealed_series_onto_the_newest_release(stagewise, tmp_path):
    args = ["--source", provision.source("0.35.0"), "--out", tmp_path / "work"]
    status, report = stagewise("rebase", "--vllm=0.35.0", "--onto=0.36.0", *args)
    assert (status, report["onto"]) == (3, "0.36.0")
    assert {patch["state"] for patch in report["patches"]} == {"clean", "conflict"}
    assert any(p["gone"] for p in report["patches"] if p["state"] == "clean")
    first = next(patch for patch in report["patches"] if patch["state"] == "conflict")
    unmerged = ["git", "diff", "--name-only", "--diff-filter=U"]
    files = subprocess.check_output(unmerged, cwd=tmp_path / "work", text=True)
    assert files.split() == first["files"]
