"""A folder stays under its limit, and keeps what was used last."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import time
from functools import partial
from unittest.mock import Mock

import pytest

from testbed.sim import store_soak
from testbed.sim.engine import run_until
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK
from testbed.store import objects as store
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix.store_client import space

# A chunk of the dense model from one rank, in whole pages and one more.
CHUNK_BYTES = 14 * 4096


def room_for(chunks):
    return {"SHFS_CAPACITY_GB": chunks * CHUNK_BYTES / 2**30}


def prompts(count):
    return [new_prompt(CHUNK + 1) for _ in range(count)]


def fill(engine, count):
    for prompt in prompts(count):
        engine.serve(prompt)


def test_the_least_recently_used_goes(start, folder):
    engine, (used, unused) = start("1x1", **room_for(10)), prompts(2)
    engine.serve_all([used, unused])
    reader = start("2x2")
    for _ in range(8):
        fill(engine, 3)
        assert store_soak.size_of(folder) <= 10 * CHUNK_BYTES
        reader.manager._index._seen.clear()
        assert reader.serve(used) == CHUNK
    assert len(store.published(folder)) >= 8 and reader.serve(unused) == 0
    assert not engine.count("errors") + reader.count("errors")


def test_an_engine_with_no_limit_keeps_to_the_folders(start, folder):
    fill(start("1x1", **room_for(5)), 1)
    fill(other := start("1x1"), 12)
    assert 3 <= len(store.published(folder)) <= 5 and not other.count("errors")
    (folder / "vllm-ledger").unlink()
    fill(other, 12)
    assert len(store.published(folder)) > 12


def limit_of(folder):
    ledger = folder / space.LEDGER
    return ledger.exists() and space.Ledger.of(ledger.read_bytes()).limit


@pytest.fixture
def small_disk(folder):
    """The folder is a file system of its own, with room for 40 chunks."""
    if not os.environ.get("STAGEWISE_TESTBED_ISOLATED"):
        pytest.skip("a small disk needs a mount namespace")
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={40 * CHUNK_BYTES}", "tmpfs", folder]
    subprocess.run(mount, check=True)
    yield
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_by_default_it_leaves_half_of_the_free_space(start, folder, small_disk):
    (old,) = prompts(1)
    start("1x1", L2_CACHE_FORMAT=1).serve(old)
    (folder / "another user's").write_bytes(bytes(10 * CHUNK_BYTES))
    free = shutil.disk_usage(folder).free
    fill(engine := start("1x1"), 1)
    run_until(lambda: limit_of(folder))
    assert engine.serve(old) == CHUNK
    fill(engine, 40)
    assert shutil.disk_usage(folder).free >= free / 2 - CHUNK_BYTES
    assert len(store.published(folder)) >= 10 and not engine.count("errors")


def test_with_no_locks_it_stops_at_half(folder, small_disk, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "no")))
    room, names = space.Space(str(folder), limit=0), map(str, range(40))
    with pytest.raises(space.StoreError, match="has used its share"):
        for path in map(folder.joinpath, names):
            room.take(CHUNK_BYTES, 0, partial(path.write_bytes, bytes(CHUNK_BYTES)))
    assert shutil.disk_usage(folder).free // CHUNK_BYTES in (20, 21)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("mode", [0o770, 0o700, 0o1777], ids=oct)
def test_those_who_may_write_to_the_folder_may_write_below(
    start, folder, mode, version
):
    folder.mkdir()
    folder.chmod(mode)
    fill(start("1x1", L2_CACHE_FORMAT=version), 1)
    run_until(lambda: version == 1 or limit_of(folder))
    modes = {path: path.stat().st_mode for path in folder.rglob("*")}
    assert {bool(each & stat.S_IWGRP) for each in modes.values()} == {mode == 0o770}
    # With this bit, what is created in a folder gets the folder's group.
    inherits = {bool(each & stat.S_ISGID) for p, each in modes.items() if p.is_dir()}
    assert inherits == {mode == 0o770}


@pytest.mark.parametrize("version", [1, 2])
def test_a_fifo_in_a_chunk_is_a_miss(start, folder, version):
    (prompt,), engine = prompts(1), start("1x1", L2_CACHE_FORMAT=version)
    engine.serve(prompt)
    (path := max(store.files(folder), key=lambda each: each.stat().st_size)).unlink()
    os.mkfifo(path)
    assert engine.serve(prompt) == 0 and not engine.count("errors", "timeout")


def test_format_1_counts_and_goes_in_its_turn(start, folder):
    (old,) = prompts(1)
    start("1x1", L2_CACHE_FORMAT=1).serve(old)
    (notes := folder / "aibrix_vllm1/notes.txt").write_text("mine")
    engine = start("1x1", **room_for(10))
    fill(engine, 2)
    assert start("1x2").serve(old) == CHUNK
    fill(engine, 12)
    assert [f for f in store.files(folder) if "vllm1" in str(f)] == [notes]


@pytest.mark.parametrize("damage", [b"", b"vKVl" + bytes(60), os.urandom(44)], ids=len)
def test_a_damaged_ledger_is_counted_again(start, folder, damage):
    fill(engine := start("1x1", **room_for(5)), 4)
    (folder / "vllm-ledger").write_bytes(damage)
    for _ in range(4):
        fill(engine, 1)
        assert store_soak.size_of(folder) <= 5 * CHUNK_BYTES
    assert engine.count("chunks_stored") == 8


def test_a_frozen_engine_that_has_the_lock_stops_only_stores(start, folder, vllm_log):
    engine = start("1x1", L2_CACHE_PER_TOKEN_TIMEOUT_MS=1000 // CHUNK, **room_for(5))
    engine.serve(prompt := new_prompt(CHUNK + 1))
    with (folder / "vllm-ledger").open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        fill(engine, 1)
        assert engine.serve(prompt) == CHUNK
    assert (
        "another engine keeps" in vllm_log.text and engine.count("chunks_stored") == 1
    )


def test_a_limit_below_one_chunk(start, folder):
    fill(engine := start("1x1", **room_for(0.5)), 1)
    assert engine.count("errors", "full") and not store.files(folder)


def test_abandoned_drafts_go_even_with_no_limit(start, folder):
    old, young = (folder / f"aibrix_vllm2/drafts/{'0' * 64}.{n}" for n in "ab")
    for draft in old, young:
        draft.mkdir(parents=True)
        (draft / ("0" * 16)).touch()
    os.utime(old, (time.time() - 7200,) * 2)
    fill(start("1x1"), 1)
    run_until(lambda: not old.exists())
    assert young.exists()


def test_a_draft_that_is_published_during_a_sweep_stays_counted(folder, monkeypatch):
    def publish_meanwhile(root):
        yield from scan(root)
        draft.rename(folder / "elsewhere")

    (draft := folder / f"aibrix_vllm2/drafts/{'0' * 64}.a").mkdir(parents=True)
    (draft / ("0" * 16)).write_bytes(bytes(4096))
    scan = space.scan
    monkeypatch.setattr(space, "scan", publish_meanwhile)
    space.Space(str(folder), limit=8192)._sweep(4096)
    assert space.Ledger.of((folder / space.LEDGER).read_bytes()).used == 8192


def test_a_sweep_that_finds_the_limit_lifted_removes_nothing(start, folder):
    fill(start("1x1"), 2)
    run_until(lambda: limit_of(folder))
    (folder / space.LEDGER).unlink()
    space.Space(str(folder), limit=0)._sweep(4096)
    assert len(store.published(folder)) == 2


def test_the_command_beside_a_running_engine(start, folder, stagewise):
    engine, (first, second) = start("2x2", **room_for(100)), prompts(2)
    start("1x2", L2_CACHE_FORMAT=1).serve(first)
    engine.serve(second)
    report = stagewise("store", "show", folder)[1]
    assert [row["chunks"] for row in report["namespaces"]] == [1, 1]
    assert report["limit"] == 100 * CHUNK_BYTES
    assert stagewise("store", "verify", folder)[0] == 0
    assert stagewise("store", "prune", folder, "--keep-gb=0")[1]["removed"] == 2
    assert not store.files(folder)
    assert [engine.serve(second), engine.serve(second)] == [0, CHUNK]


@pytest.mark.matrix
@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.timeout(3600)
def test_soak(folder, rounds):
    events = dict.fromkeys(["hits", "kills", "damaged", "corrupt"], 0)
    # The ledger counts a page more for each file, and these files are small.
    seen = store_soak.run(folder, rounds, fullest=0.6, written=3, **events)
    print(seen)
    assert seen["fullest"] <= 1
