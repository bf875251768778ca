"""The connector over real NIXL, with no model."""

import itertools
import socket
import time
from unittest.mock import patch

import pytest
import torch

from stagewise_testbed.workers import pretend_to_be_on
from testbed.engines.servers import free_port
from testbed.v0_10.rig import (
    WINDOWED,
    Side,
    assert_decodes,
    assert_fails,
    assert_transfers,
    new_prompt,
    prefill,
)
from vllm.distributed.kv_transfer.kv_connector.v1 import nixl_connector
from vllm.plugins import load_general_plugins
from vllm.v1.request import RequestStatus

load_general_plugins()

KINDS = {
    "dense": {},
    "flashinfer": {"env": {"VLLM_ATTENTION_BACKEND": "FLASHINFER_VLLM_V1"}},
    "mla": {"kind": "mla"},
    "chunked": {"chunked": True, "enable_prefix_caching": False},
}
LAYOUTS = ["1x1", "1x2:1,5", "1x3", "1x3:3,0,3", "1x6", "2x1", "2x2", "4x2:4,2", "8x1"]


@pytest.fixture(scope="module")
def shared():
    return Side("1x1", blocks=64), Side("1x1", blocks=32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layouts", ["1x2:1,5-2x3", "1x3:3,0,3-1x4:1,2,0,3"])
def test_layouts(kind, layouts):
    assert_transfers(*(Side(each, **KINDS[kind]) for each in layouts.split("-")))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_pair_of_layouts(kind):
    """A decode TP above the 4 KV heads needs a prefill TP of at least 4."""
    producers, consumers = ({n: Side(n, **KINDS[kind]) for n in LAYOUTS} for _ in "pd")
    for p, d in itertools.product(LAYOUTS, repeat=2):
        producer, consumer, prompt = producers[p], consumers[d], new_prompt(20)
        if int(d[0]) < int(p[0]):
            says = "must be a multiple"
        elif int(p[0]) < 4 < int(d[0]) and kind != "mla":
            says = "a decode TP of at most 4"
        else:
            assert_transfers(producer, consumer)
            continue
        with patch.dict("os.environ", VLLM_NIXL_ABORT_REQUEST_TIMEOUT="0"):
            assert_fails(consumer, prompt, *prefill(producer, prompt), says)


@pytest.mark.parametrize("kind", ["dense", "flashinfer"])
def test_one_kv_head_per_rank(kind):
    assert_transfers(*(Side(each, **KINDS[kind]) for each in ("4x1", "8x1")))


def test_blocks_that_left_the_window_are_not_cached():
    producer, consumer = Side("1x1", **WINDOWED), Side("1x1", **WINDOWED)
    long = new_prompt(200)
    name, params = prefill(producer, long)
    assert params["remote_block_ids"][:4] == [0] * 4
    assert_decodes(consumer, long, name, params)
    short = long[:64] + new_prompt(5)
    assert_decodes(consumer, short, *prefill(producer, short))


def test_memory_on_another_gpu_than_the_rank(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "get_device", torch.Tensor.get_device)
    monkeypatch.setenv("STAGEWISE_TESTBED_GPU", "0")
    sides = []
    for ordinal in (3, 5):
        pretend_to_be_on(ordinal)
        sides.append(Side("1x1"))
    assert_transfers(*sides)


def test_blocks_stay_until_every_decode_stage_has_read():
    producer, consumer, prompt = Side("1x1"), Side("2x2"), new_prompt(40)
    name, params = prefill(producer, prompt)
    *others, late = consumer.workers
    consumer.workers = others
    consumer.submit(prompt, params, 1, name)
    batch, work = consumer.schedule()
    consumer.finish(batch, consumer.run(batch, work))
    until = time.monotonic() + 1
    consumer.step_until(lambda: producer.step() or time.monotonic() > until)
    assert producer.used_blocks == 3 and name not in consumer.replies

    consumer.workers = [late]
    consumer.run(batch, work)
    consumer.workers = [*others, late]
    consumer.step_until(lambda: name in consumer.replies)
    producer.step_until(lambda: not producer.used_blocks)
    assert not consumer.wrong


def test_a_request_aborted_before_it_is_scheduled_frees_the_prefill():
    producer, consumer, prompt = Side("1x2"), Side("1x3"), new_prompt(40)
    name, params = prefill(producer, prompt)
    consumer.submit(prompt, params, 1, name)
    consumer.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    producer.step_until(lambda: consumer.step() or not producer.used_blocks)
    assert not consumer.scheduler.finished_recving_kv_req_ids


def test_pools_of_different_sizes(shared):
    producer, consumer = shared
    prompts = [new_prompt(300) for _ in range(3)]
    legs = [prefill(producer, prompt) for prompt in prompts]
    assert max(i for _, params in legs for i in params["remote_block_ids"]) > 32
    for prompt, leg in zip(prompts, legs):
        assert_decodes(consumer, prompt, *leg)
    assert_transfers(consumer, producer)


def test_a_prefill_that_owns_blocks_past_the_prompt(shared):
    producer, consumer = shared
    prompt = new_prompt(40)
    name, params = prefill(producer, prompt, max_tokens=20)
    assert len(params["remote_block_ids"]) == 4
    assert_decodes(consumer, prompt, name, params)


BAD_PARAMS = {
    "past-the-pool": ({"remote_block_ids": [1, 2, 64]}, "outside its pool of 64"),
    "negative": ({"remote_block_ids": [1, -1, 2]}, "outside its pool of 64"),
    "too-few": ({"remote_block_ids": [1, 2]}, "2 blocks but 3 are needed"),
    "no-ids": ({"remote_block_ids": []}, "0 blocks but 3 are needed"),
    "null-ids": ({"remote_block_ids": None}, "bad remote_block_ids"),
    "text-ids": ({"remote_block_ids": ["1", 2, 3]}, "'1' is not a block id"),
    "nested-ids": ({"remote_block_ids": [[1, 2, 3]]}, "is not a block id"),
    "no-host": ({"remote_host": None}, "remote_host is missing"),
    "engine": ({"remote_engine_id": []}, "remote_engine_id must be text"),
    "port": ({"remote_port": "x"}, "remote_port must be an integer"),
    "tp": ({"tp_size": 0}, "tp_size must be an integer"),
}


@pytest.mark.parametrize(("change", "says"), BAD_PARAMS.values(), ids=BAD_PARAMS)
def test_bad_params(shared, change, says):
    """The prefill stays, so the right parameters still work."""
    producer, consumer = shared
    prompt = new_prompt(40)
    name, params = prefill(producer, prompt)
    assert_fails(consumer, prompt, name, params | change, says)
    assert_decodes(consumer, prompt, name, params)


def test_numbers_that_a_proxy_has_made_floats(shared):
    producer, consumer = shared
    prompt = new_prompt(40)
    name, params = prefill(producer, prompt)
    floats = {key: float(params[key]) for key in ("remote_port", "tp_size")}
    floats["remote_block_ids"] = [*map(float, params["remote_block_ids"])]
    assert_decodes(consumer, prompt, name, params | floats)


@pytest.mark.parametrize("fault", ["engine", "port"])
def test_a_failed_handshake(fault, monkeypatch):
    monkeypatch.setattr(nixl_connector, "HANDSHAKE_TIMEOUT_S", 2, raising=False)
    producer, consumer, prompt = Side("1x1"), Side("1x1"), new_prompt(40)
    name, params = prefill(producer, prompt)
    change, says = {
        "engine": ({"remote_engine_id": "another"}, "engine ID mismatch"),
        "port": ({"remote_port": free_port()}, "VLLM_NIXL_SIDE_CHANNEL_HOST"),
    }[fault]
    assert_fails(consumer, prompt, name, params | change, says)
    assert_decodes(consumer, prompt, name, params)


@pytest.mark.parametrize("call", ["make_prepped_xfer", "check_xfer_state"])
def test_one_read_of_several_fails(call):
    producer, consumer, prompt = Side("1x3"), Side("1x2"), new_prompt(40)
    agent = consumer.workers[1].inner.nixl_wrapper
    real, calls = getattr(agent, call), itertools.count()

    def second_call_fails(*args, **kwargs):
        if next(calls) == 1:
            raise RuntimeError("NIXL_ERR_REMOTE_DISCONNECT")
        return real(*args, **kwargs)

    setattr(agent, call, second_call_fails)
    assert_fails(consumer, prompt, *prefill(producer, prompt), "REMOTE_DISCONNECT")
    assert_decodes(consumer, prompt, *prefill(producer, prompt))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_port_in_use():
    with (
        socket.create_server(("127.0.0.1", free_port())) as taken,
        pytest.raises(RuntimeError, match="VLLM_NIXL_SIDE_CHANNEL_PORT"),
    ):
        Side("1x1", port=taken.getsockname()[1])


NHD = {"env": {"VLLM_KV_CACHE_LAYOUT": "NHD"}}
TRITON = {"env": {"VLLM_ATTENTION_BACKEND": "TRITON_ATTN_VLLM_V1"}}
DCP = {"decode_context_parallel_size": 2}
DISAGREEMENTS = {
    "dtype": ("1x1", {"dtype": "float16"}, "1x1", {"dtype": "bfloat16"}, "--dtype"),
    "block-size": ("1x1", {"block_size": 32}, "1x2", {}, "--block-size"),
    "layout": ("1x2", NHD, "1x1", {}, "same VLLM_KV_CACHE_LAYOUT"),
    "split-nhd": ("1x1", NHD, "2x1", NHD, "VLLM_KV_CACHE_LAYOUT=HND"),
    "backend": ("1x1", KINDS["flashinfer"], "1x1", {}, "VLLM_ATTENTION_BACKEND"),
    "split-triton": ("1x1", TRITON, "2x1", TRITON, "laid out by head"),
    "dcp": ("2x1", {}, "2x1", DCP, "--decode-context-parallel-size"),
    "dcp-and-tp": ("2x1", DCP, "4x1", DCP, "the same TP size"),
    "smaller-tp": ("2x1", {}, "1x2", {}, "must be a multiple"),
}


@pytest.mark.parametrize("case", DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_a_peer_that_disagrees(case):
    producer, consumer = Side(case[0], **case[1]), Side(case[2], **case[3])
    prompt = new_prompt(10)
    assert_fails(consumer, prompt, *prefill(producer, prompt), case[4])


def test_a_wrong_tp_size_does_not_spoil_later_requests():
    producer, consumer, prompt = Side("2x1"), Side("2x1"), new_prompt(40)
    name, params = prefill(producer, prompt)
    assert_fails(consumer, prompt, name, params | {"tp_size": 1}, "gives tp_size 1")
    assert_decodes(consumer, prompt, name, params)


@pytest.mark.parametrize(
    ("field", "change", "says"),
    [
        ("num_blocks", lambda count: count - 1, "number of blocks: [127, 128]"),
        ("layer_names", lambda names: [*names[:-1], "other"], "such as other"),
    ],
)
def test_prefill_stages_that_do_not_fit(field, change, says):
    real, calls = nixl_connector.NixlAgentMetadata, itertools.count()

    def first_differs(**fields):
        if not next(calls):
            fields[field] = change(fields[field])
        return real(**fields)

    with patch.object(nixl_connector, "NixlAgentMetadata", first_differs):
        producer = Side("1x2")
    prompt = new_prompt(40)
    assert_fails(Side("1x2"), prompt, *prefill(producer, prompt), says)


def test_a_notification_that_overtakes_the_pipeline():
    """The producer has two batches in flight, as with two stages."""
    producer, consumer, prompt = Side("1x1"), Side("1x1"), new_prompt(40)
    name = producer.submit(prompt, {"do_remote_decode": True})
    first, second = producer.schedule(), producer.schedule()
    producer.finish(first[0], producer.run(*first))
    assert_decodes(consumer, prompt, name, producer.replies[name].kv_transfer_params)
    time.sleep(0.5)
    producer.finish(second[0], producer.run(*second))
    producer.step_until(lambda: not producer.used_blocks, seconds=5)


def test_an_old_notification_does_not_free_a_new_request_of_that_name():
    producer, consumer, prompt = Side("1x2"), Side("1x1"), new_prompt(40)
    name, params = prefill(producer, prompt)
    assert_decodes(consumer, prompt, name, params)
    producer.step_until(lambda: not producer.used_blocks)
    consumer.complete(prompt, params, 1, name)
    time.sleep(0.5)
    producer.complete(prompt, {"do_remote_decode": True}, 1, name)
    for _ in range(3):
        producer.step()
    assert producer.used_blocks == 3


@pytest.mark.parametrize("offset", [1e6, -1e6], ids=["ahead", "behind"])
def test_a_worker_on_a_node_with_another_clock(offset, monkeypatch):
    producer, clock, now = Side("1x1"), time.perf_counter, [offset]
    run = producer.run

    def run_elsewhere(*batch):
        with patch("time.perf_counter", lambda: clock() + now[0]):
            return run(*batch)

    monkeypatch.setattr(producer, "run", run_elsewhere)
    prefill(producer, new_prompt(40))
    for seconds, blocks in [(0, 3), (60, 3), (61, 0)]:
        now[0] += seconds
        producer.step()
        assert producer.used_blocks == blocks
