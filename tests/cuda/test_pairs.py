"""KV moves between the GPUs of engines that run vLLM's real CUDA code."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed import models
from testbed.engines.servers import process_tree, wait_until
from testbed.judges import pairs, reuse
from testbed.setup import trees
from testbed.store import objects as store

slow = pytest.mark.slow
CUT = "--block-size=48"
LEAVING = "--scheduler-cls=fake_gpu.scheduler.LeavingScheduler"


def cases(*lengths):
    return [c for c in models.generated("llama").cases if len(c.prompt) in lengths]


@pytest.mark.parametrize(
    ("mode", "prefill", "decode", "transport"),
    [
        ("pull", "2x1", "1x2", "auto"),
        pytest.param("pull", "2x2", "2x1", "nccl", marks=slow),
        pytest.param("push", "1x2:2,4", "2x2", "auto", marks=slow),
    ],
)
def test_a_pair(serve, mode, prefill, decode, transport):
    both = {"mode": mode, "env": {"VLLM_PP_TRANSPORT": transport}}
    producer = serve(prefill, "3,1,2,0", **both)
    consumer = serve(decode, "7,6,5,4", CUT, **both)
    pairs.assert_pair_works(producer.wait(), consumer.wait(), cases(33, 257))
    logs = producer.log + consumer.log
    assert "kv_buffer_device: cuda, use_host_buffer: False" in logs
    assert "['CUSTOM', 'PYNCCL']" in logs
    assert ("PP transport: copy engines" in logs) == (transport == "auto")


@slow
def test_the_store(serve, tmp_path):
    env = store.on_disk(tmp_path, BLOCK_SIZE=reuse.CHUNK)
    writer = serve("1x2", "1,0", connector=reuse.AIBRIX, env=env)
    reader = serve("2x1", "5,2", connector=reuse.AIBRIX, env=env)
    (case,) = cases(257)
    assert pairs.is_right(writer.wait().complete(case.prompt), case)
    wait_until(lambda: writer.counter("aibrix_chunks_stored") >= 4, "the store")
    reuse.assert_loads(reader.wait(), case)
    assert not writer.counter("aibrix_errors") + reader.counter("aibrix_errors")


@contextlib.contextmanager
def frozen(engine):
    processes = process_tree(engine.process.pid)
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    yield
    for process in processes:
        process.send_signal(signal.SIGCONT)


@slow
@pytest.mark.parametrize("is_fixed", [True, False], ids=["fixed", "without the fix"])
def test_a_load_into_the_blocks_of_clients_that_have_left(serve, is_fixed):
    """The zeroing after their cut loads must not come after this load."""
    tree = None if is_fixed else trees.patched_tree(["nixl-finish-before-report"])
    one_prompt = "--num-gpu-blocks-override=7", "--max-model-len=288"
    producer = serve("1x1", "0", tree=tree)
    consumer = serve("1x1", "1", CUT, LEAVING, *one_prompt, tree=tree)
    *short, long = cases(5, 31, 257)
    pairs.assert_pair_works(producer.wait(), consumer.wait(), short[:1])
    params = [pairs.prefill(producer, case.prompt) for case in (*short, long)]

    def send(case, own, name):
        waiting = consumer.metric("num_requests_waiting")
        reply = pool.submit(consumer.complete, case.prompt, own, request_id=name)
        wait_until(lambda: consumer.metric("num_requests_waiting") > waiting, name)
        return reply

    pool = ThreadPoolExecutor(3)
    with pairs.receiving(consumer, 256):
        # The long prompt needs every block, so it waits for those of the short ones.
        with frozen(producer):
            *_, reply = map(send, (*short, long), params, ["leaves", "leaves-too", "x"])
        assert pairs.is_right(reply.result(), long) == is_fixed


@pytest.mark.parametrize(
    "waits",
    [True, pytest.param(False, marks=slow)],
    ids=["with the event", "without it"],
)
def test_no_block_is_streamed_before_it_is_written(serve, waits):
    impatient = ["--worker-extension-cls=fake_gpu.impatient.Extension"] * (not waits)
    producer = serve("1x1", "0", "--max-num-batched-tokens=64", *impatient, mode="push")
    consumer = serve("1x1", "1", mode="push")
    short, long = cases(5, 257)
    params = pairs.prefill(producer.wait(), short.prompt)
    consumer.wait().complete(short.prompt, params)
    with pairs.receiving(consumer, 256):
        reply = pairs.at_once(producer, consumer, pairs.address(params), long.prompt)
    assert pairs.is_right(reply, long) == waits
    wait_until(lambda: producer.counter("nixl_early_writes"), "an early write", 15)
