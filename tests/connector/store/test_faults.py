"""The store is only a cache: whatever it does, requests get the right tokens."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from stagewise_testbed import fake_cuda
from testbed.sim.engine import run_until
from testbed.sim.model import answer
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK
from testbed.sim.worker import Worker
from testbed.store import objects as store

LENGTH, WHOLE = 5 * CHUNK + 9, 5 * CHUNK
# One chunk of the dense model on a worker at 1x1.
SLOT = 6 * 4 * CHUNK * 32
# A call may take a second.
QUICK = {"L2_CACHE_PER_TOKEN_TIMEOUT_MS": 1000 // CHUNK}


def flip_a_bit(file, other):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "evicted": ("missing", lambda file, other: file.unlink()),
    "truncated": ("corrupt", lambda file, other: os.truncate(file, 100)),
    "flipped": ("corrupt", flip_a_bit),
    "table": (
        "corrupt",
        lambda file, other: file.write_bytes(b"x" + other.read_bytes()),
    ),
    "swapped": ("corrupt", lambda file, other: file.write_bytes(other.read_bytes())),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_recomputed_and_replaced(start_in_each_format, folder, damage):
    """Under the default policy, which fails a request whose load failed."""
    prompt, (cause, spoil) = new_prompt(LENGTH), DAMAGE[damage]
    start = start_in_each_format
    start("2x2").serve(prompt)
    # One file in each chunk, so that not every stage of the reader notices.
    objects = store.objects(folder)
    step = len(objects) // 5
    for file, other in zip(objects[::step], objects[1::step]):
        spoil(file, other)
    reader = start("1x3")
    assert reader.serve(prompt) == 0
    assert reader.count("errors") == reader.count("errors", cause) > 0
    assert start("4x1").serve(prompt) == WHOLE


def test_a_pack_of_another_chunk(start, folder):
    """Its name and its table are right, so only its records can tell."""
    prompt = new_prompt(2 * CHUNK + 1)
    start("1x1").serve(prompt)
    one, other = store.objects(folder)
    one.write_bytes(other.read_bytes())
    reader = start("1x1")
    assert reader.serve(prompt) == 0 < reader.count("errors", "corrupt")


def test_a_damaged_marker_is_a_miss(start, folder):
    prompt = new_prompt(CHUNK + 1)
    start("1x1", L2_CACHE_FORMAT=1).serve(prompt)
    flip_a_bit(*store.published(folder), None)
    assert [start("1x2").serve(prompt), start("2x1").serve(prompt)] == [0, CHUNK]


def test_a_chunk_that_one_stage_failed_to_save_is_not_published(
    start_in_each_format, folder
):
    engine = start_in_each_format("1x2")
    link = engine.half(engine.workers[1]).connector_worker.worker._link
    link.close()
    engine.serve(new_prompt(LENGTH))
    assert store.objects(folder) and not store.published(folder)


def second_stage_in(folder):
    def move(worker):
        def warm_up():
            spec = worker.connector._spec
            spec.settings = replace(spec.settings, shfs_root=str(folder))
            Worker.compile_or_warm_up_model(worker)

        if worker.stage:
            worker.compile_or_warm_up_model = warm_up

    return move


def test_a_stage_that_saves_to_another_folder(start, folder, tmp_path, vllm_log):
    engine = start("1x2", prepare=second_stage_in(tmp_path / "local"))
    engine.serve(new_prompt(LENGTH))
    assert not store.files(folder) and not engine.count("chunks_stored")
    assert "all nodes of this engine mount one folder" in vllm_log.text


def test_format_1_with_a_folder_on_each_node(start, tmp_path):
    prepare = second_stage_in(tmp_path / "local")
    engine, prompt = (
        start("1x2", L2_CACHE_FORMAT=1, prepare=prepare),
        new_prompt(LENGTH),
    )
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, WHOLE]


def test_a_chunk_is_not_loaded_before_it_is_published(start):
    engine, prompt = start("1x1"), new_prompt(LENGTH)
    link, call = engine.manager._index._link, engine.manager._index._link.call
    link.call = lambda request: (
        time.sleep(0.5 * (request.op == "mark")) or call(request)
    )
    engine.submit(prompt, max_tokens=1)
    run_until(lambda: engine.manager._index.is_writing, engine)
    assert engine.serve(prompt) == WHOLE and not engine.count("errors")


def test_down_at_start_up(start, folder, vllm_log):
    folder.touch()
    engine = start("1x2")
    assert engine.serve(new_prompt(LENGTH)) == 0
    assert engine.count("errors", "io")
    assert f"KV store error (io): {folder}" in vllm_log.text
    folder.unlink()
    engine.assert_recovers()


def test_a_root_that_cannot_be_made(start, folder, vllm_log):
    folder.touch()
    engine = start("1x1", SHFS_ROOT=folder / "below")
    assert engine.serve(new_prompt(LENGTH)) == 0
    assert engine.count("errors") == engine.count("errors", "unavailable") > 0
    assert f"cannot open {folder / 'below'}" in vllm_log.text


AIBRIX_PATHS = """
import sys
from aibrix_kvcache.l2.connectors.shfs import SHFSConnector
for name in sys.argv[2:]:
    print(SHFSConnector(sys.argv[1], None)._key_to_filepath(bytes.fromhex(name)))
"""


@pytest.mark.matrix
def test_files_are_where_aibrix_puts_them(start, folder):
    """Stores in format 1 have been written through AIBrix's own back end too."""
    start("2x2", L2_CACHE_FORMAT=1).serve(new_prompt(LENGTH))
    files = store.files(folder)
    assert len(files) == 5 * (24 + 1)
    # Not in this process, which as an engine must never import AIBrix.
    ask = [sys.executable, "-c", AIBRIX_PATHS, folder / "aibrix_vllm1"]
    theirs = subprocess.check_output([*ask, *(f.name for f in files)], text=True)
    assert theirs.splitlines()[-len(files) :] == list(map(str, files))


def test_the_l1_works_while_the_store_is_down(start, folder):
    folder.touch()
    engine, prompt = start("1x2", L1_CACHE_ENABLED=1), new_prompt(LENGTH)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, WHOLE]
    assert engine.count("chunk_hits", "l1") == 5


def test_a_full_disk_is_still_read(start, folder):
    if not os.environ.get("STAGEWISE_TESTBED_ISOLATED"):
        pytest.skip("a small disk needs a mount namespace")
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-osize=400k", "tmpfs", folder], check=True)
    try:
        engine = start("1x2", SHFS_CAPACITY_GB=1)
        first, second = new_prompt(LENGTH), new_prompt(LENGTH)
        assert engine.serve(first) == engine.serve(second) == 0
        assert engine.count("errors", "io")
        assert engine.serve(first) == WHOLE > engine.serve(second)
        subprocess.run(["mount", "-oremount,size=64m", folder], check=True)
        engine.assert_recovers()
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.matrix
@pytest.mark.parametrize("who", ["scheduler", "worker"])
def test_a_call_that_never_returns(start, who):
    prompt = new_prompt(LENGTH)
    start("1x1").serve(prompt)
    engine = start("2x2", **QUICK)
    (pid,) = engine.client_pids(
        [engine.scheduler if who == "scheduler" else engine.workers[3]]
    )
    os.kill(pid, signal.SIGSTOP)
    assert (
        engine.serve_all([prompt, *(new_prompt(LENGTH) for _ in range(3))]) == [0] * 4
    )
    assert engine.count("errors", "timeout")
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    engine.assert_recovers()


@pytest.mark.parametrize("l1", [0, 1])
def test_a_slot_is_not_used_while_a_killed_read_may_land_there(start, l1):
    """A process that waits for a disk can outlast SIGKILL. A mock stands for one."""
    prompt, other = new_prompt(CHUNK + 1), new_prompt(CHUNK + 1)
    start("1x1").serve_all([prompt, other])
    sizes = {"L1_CACHE_CAPACITY_GB": SLOT / 2**30, "extra": {"staging_bytes": 2 * SLOT}}
    engine = start("1x1", L1_CACHE_ENABLED=l1, **sizes | QUICK)
    link = engine.half(engine.workers[0]).connector_worker.worker._link
    link._client.kill()
    link._client = hung = Mock(**{"ask.side_effect": TimeoutError})
    hung.has_exited.return_value = False
    assert engine.serve(prompt) == 0
    link._pauses.clear()
    assert engine.serve(other) == 0
    hung.has_exited.return_value = True
    assert engine.serve(prompt) == CHUNK


def test_such_a_slot_does_not_block_the_l1(start):
    engine = start("1x1", L1_CACHE_ENABLED=1, L1_CACHE_CAPACITY_GB=8 * SLOT / 2**30)
    link = engine.half(engine.workers[0]).connector_worker.worker._link
    link._dying[0] = Mock(**{"has_exited.return_value": False})
    engine.serve(new_prompt(CHUNK + 1))
    prompt = new_prompt(CHUNK + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, CHUNK]
    assert engine.count("errors", "copy") == engine.count("chunk_hits", "l1") == 1


def test_clients_that_crash_are_replaced(start):
    prompt = new_prompt(LENGTH)
    start("1x1").serve(prompt)
    engine = start("1x2")
    for pid in engine.client_pids([engine.scheduler, *engine.workers]):
        os.kill(pid, signal.SIGSEGV)
    assert engine.serve(prompt) == WHOLE


@pytest.mark.matrix
def test_a_long_step_does_not_use_up_a_stores_time(start, monkeypatch):
    """On a GPU, the copy to the host waits for the step that is running."""
    engine = start("1x1", extra={"kv_transfer_timeout": 2})
    done, step_ends = fake_cuda.Stream.done, time.monotonic() + 3
    monkeypatch.setattr(
        fake_cuda.Stream, "done", lambda own: time.monotonic() > step_ends and done(own)
    )
    engine.serve(prompt := new_prompt(2 * CHUNK + 1))
    assert engine.count("chunks_stored") == 2
    assert engine.serve(prompt) == 2 * CHUNK


def test_a_slow_load_ends_at_the_deadline(start):
    prompt = new_prompt(LENGTH)
    start("1x1").serve(prompt)
    engine = start("1x1", extra={"kv_transfer_timeout": 1})
    link = engine.half(engine.workers[0]).connector_worker.worker._link
    call = link.call
    link.call = lambda request: time.sleep(0.4) or call(request)
    assert engine.serve(prompt) == 0
    assert engine.count("errors", "timeout")


@contextlib.contextmanager
def frozen(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    yield
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


def test_a_slow_store_holds_up_no_block_and_no_token(start):
    engine = start("1x2", blocks=18, L2_CACHE_PER_TOKEN_TIMEOUT_MS=10_000)
    prompts = [new_prompt(LENGTH) for _ in range(3)]
    with frozen(engine.client_pids(engine.workers)):
        # Each needs the blocks of the one before, which is still being stored.
        for prompt in prompts:
            reply = engine.submit(prompt, max_tokens=1)
            run_until(lambda: reply.finish_reason, engine)  # noqa: B023
            assert reply.tokens == answer(prompt, 1)
    engine.settle()
    assert start("2x1").serve_all(prompts) == [WHOLE] * 3


def test_an_abort_during_a_load(start):
    prompt = new_prompt(LENGTH)
    start("1x1").serve(prompt)
    engine = start("2x2", blocks=18)
    with frozen(engine.client_pids(engine.workers[:1])):
        reply = engine.submit(prompt)
        run_until(lambda: engine.used_blocks, engine)
        engine.abort(reply)
        other = engine.submit(new_prompt(LENGTH))
        for _ in range(20):
            engine.step()
        assert not other.tokens, "it got blocks that a load may still write"
    engine.settle()
    assert other.tokens == answer(other.prompt, 4)


def test_staging_is_bounded_and_a_longer_load_streams_through_it(start):
    prompts = [new_prompt(LENGTH) for _ in range(3)]
    start("1x1").serve_all(prompts)
    engine = start("1x1", extra={"staging_bytes": 4 * SLOT})
    host = engine.half(engine.workers[0]).connector_worker.worker._host
    assert os.fstat(host.fd).st_size == 4 * SLOT
    assert engine.serve_all(prompts) == [WHOLE] * 3


def test_the_l1_alone_keeps_the_start_of_recent_prompts(start, folder):
    engine = start(
        "1x1",
        L1_CACHE_ENABLED="true",
        L1_CACHE_CAPACITY_GB=8 * SLOT / 2**30,
        L2_CACHE_BACKEND="",
    )
    first, second = new_prompt(LENGTH), new_prompt(LENGTH)
    hits = [engine.serve(prompt) for prompt in (first, second, second, first)]
    assert hits == [0, 0, WHOLE, 3 * CHUNK]
    assert not folder.exists()


def test_the_l1_keeps_what_came_from_the_store(start):
    prompt = new_prompt(LENGTH)
    start("2x2", L1_CACHE_ENABLED=1).serve(prompt)
    engine = start("1x2", L1_CACHE_ENABLED=1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [WHOLE, WHOLE]
    assert engine.count("chunk_hits", "l1") == engine.count("chunk_hits", "l2") == 5
