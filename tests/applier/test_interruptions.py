"""Kills, full disks and runs that overlap."""

import fcntl
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from stagewise.errors import StagewiseError
from stagewise.series import load_series
from tests.applier import samples
from tests.applier.samples import PATCHED, read, snapshot

WRITES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"}


def killed_at(count, action):
    """Run `action` in a child that dies just before its `count`th write."""
    if (pid := os.fork()) == 0:
        seen = itertools.count()

        def die(event, _):
            if event in WRITES and next(seen) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        status = 1
        try:
            sys.addaudithook(die)
            action()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize("repair", ["stock", "old", "new"])
@pytest.mark.parametrize(
    ("start", "goal"), [("stock", "old"), ("old", "new"), ("old", "stock")]
)
def test_the_next_run_repairs_a_kill_at_any_point(
    release, make_release, site, start, goal, repair
):
    tree = Tree.locate(str(site))
    old = load_series(release.home, "0.35.0")
    new = load_series(make_release("newer", samples.NEXT_SERIES).home, "0.35.0")
    go = {
        "stock": lambda: applier.revert(tree),
        "old": lambda: applier.apply(tree, old),
        "new": lambda: applier.apply(tree, new),
    }
    go[repair]()
    wanted = snapshot(site)
    for count in itertools.count():
        go[start]()
        if not killed_at(count, go[goal]):
            break
        # A digest is only ever shown for a whole patch set.
        if applier.status(tree, old).digest == old.digest:
            assert read(site, PATCHED) == PATCHED
        go[repair]()
        assert snapshot(site) == wanted, f"killed before write {count}"
    assert count > 10


@pytest.mark.parametrize("room", [0, 100, 600])
def test_a_full_disk_leaves_the_tree_untouched(release, site, room):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    release.refuse(site, code="write-failed", says="File too large", preexec_fn=limit)
    release.succeed(site)
    assert read(site, PATCHED) == PATCHED


def test_a_rename_that_fails_is_rolled_back(release, site, monkeypatch):
    """As it does for a file that is mounted into a container."""
    rename = os.replace

    def busy(source, target):
        if Path(target).name == "worker.py":
            raise OSError(16, "Device or resource busy", target)
        rename(source, target)

    monkeypatch.setattr(os, "replace", busy)
    before = snapshot(site)
    with pytest.raises(StagewiseError, match="busy"):
        applier.apply(Tree.locate(str(site)), load_series(release.home, "0.35.0"))
    assert snapshot(site) == before


def test_runs_wait_for_each_other(release, site):
    def waiting():
        locks = Path("/proc/locks").read_text().splitlines()
        return {int(line.split()[5]) for line in locks if "-> FLOCK" in line}

    before = snapshot(site)
    folder = os.open(site / "vllm", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    command = release.command(site, "--json")
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    while not waiting() >= {run.pid for run in runs}:
        assert all(run.poll() is None for run in runs), "a run did not wait"
        time.sleep(0.01)
    assert snapshot(site) == before
    os.close(folder)

    written = [len(json.loads(run.communicate()[0])["files"]) for run in runs]
    assert sorted(written) == [0, 0, 0, len(PATCHED)]
