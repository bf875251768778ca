"""A push writes whole blocks of full attention while its prefill still runs."""

import contextlib
import uuid
from unittest.mock import patch

import pytest
import torch
from msgspec import msgpack

from testbed.sim.engine import run_until
from testbed.sim.model import Model
from testbed.sim.pair import Pair, new_prompt

CHUNK, LENGTH = 96, 470
CHUNKED = {"max_num_batched_tokens": CHUNK}
PREFILL = {"do_remote_decode": True}


def memory(engine):
    """A copy of each worker's KV cache."""
    return [
        torch.cat([cache.flatten().view(torch.uint8) for cache in w.caches.values()])
        for w in engine.workers
    ]


def changed(engine, before):
    """For each worker, whether something has been written to it since `before`."""
    return [not torch.equal(*each) for each in zip(memory(engine), before)]


def nixl(engine):
    return [worker.connector.connector_worker for worker in engine.workers]


def register(engines, prompt, name):
    """Queue a decode leg, and wait until each producer worker with KV knows of it."""
    reply = engines.decode_early(prompt, name)
    workers = [each for each in nixl(engines.producer) if each.num_regions]

    def has_heard(worker):
        return any(leg["request_id"] == reply.id for leg in worker._sender.waiting)

    run_until(lambda: all(map(has_heard, workers)), engines.consumer)
    return reply


def compute(engines, prefill, tokens):
    """Run a prefill that far, and no further."""
    request = engines.producer.scheduler.requests[prefill.id]
    while request.num_computed_tokens < tokens:
        engines.producer.step()


def stream(engines, prompt, tokens=3 * CHUNK):
    """Both legs, with the prefill stopped half-way and KV sent to each decode worker.

    Each stage writes from its own thread, so one's write says nothing of another's.
    """
    reply = register(engines, prompt, name := uuid.uuid4().hex)
    before = memory(engines.consumer)
    prefill = engines.producer.submit(prompt, PREFILL, 1, name)
    compute(engines, prefill, tokens)
    run_until(
        lambda: all(changed(engines.consumer, before)),
        engines.consumer,
        otherwise="nothing was written early to some decode worker",
    )
    return prefill, reply


def settle(engines):
    """Wait until no early write is in flight."""
    streams = [each._streams for each in nixl(engines.producer)]
    run_until(lambda: not any(s.is_busy or s.peers() for s in streams))


@contextlib.contextmanager
def in_flight(engine):
    """Its writes land, but it does not hear that they have ended."""
    with contextlib.ExitStack() as stack:
        for each in nixl(engine):
            agent = each.nixl_wrapper
            stack.enter_context(
                patch.object(agent, "check_xfer_state", return_value="PROC")
            )
        yield


def bytes_sent(engines):
    engines.assert_drained()
    return engines.producer.stats.pop("bytes_transferred")


@pytest.mark.parametrize(
    ("pattern", "prefill", "decode", "size", "decode_size"),
    [
        ("FFFF", "1x1", "1x1", 32, 32),
        ("FFFFFF", "2x2", "1x3", 32, 32),
        ("FFFFFF", "1x2", "2x2", 48, 32),
        ("FFFF", "4x1", "4x2", 32, 80),
        ("LLLL", "2x2", "1x2", 32, 32),
        ("FSFSFS", "1x2", "2x3", 32, 32),
        ("FCFC", "1x1", "1x2", 16, 32),
        ("GGFGGF", "2x2", "1x2", 32, 32),
        ("MFMF", "1x2", "2x1", 64, 48),
        ("F--F", "1x4", "1x1", 32, 32),
    ],
)
def test_kv_moves_during_the_prefill(pair, pattern, prefill, decode, size, decode_size):
    p, d = CHUNKED | {"block_size": size}, {"block_size": decode_size}
    engines = pair(prefill, decode, p, d, mode="push", model=Model(pattern))
    prompt = new_prompt(LENGTH)
    prefilled, reply = stream(engines, prompt)
    engines.assert_transferred(reply)
    engines.assert_released(prefilled)
    streamed = bytes_sent(engines)
    engines.assert_serves(new_prompt(LENGTH))
    assert streamed == bytes_sent(engines), "a block was sent twice"

    # Both sides have a prefix, and then only the decoder has one.
    for _ in range(2):
        _, reply = stream(engines, new_prompt(LENGTH, prompt[:130]), 4 * CHUNK)
        engines.assert_transferred(reply)
        engines.assert_drained()
        assert engines.producer.scheduler.reset_prefix_cache()


@pytest.mark.parametrize("length", [2 * CHUNK + 1, 4 * CHUNK - 1, 4 * CHUNK])
@pytest.mark.parametrize(
    "options",
    [
        {"model": Model("FFFF", kernel_block=8)},
        {"model": Model("FF", draft="F"), "drafts": 2, "async_scheduling": True},
        {"model": Model("MMMF" * 4), "regroup": True, "memory": 2 << 20},
    ],
    ids=["kernel blocks", "drafts", "other groups"],
)
def test_other_caches(pair, options, length):
    layout = "1x2:11,5" if "regroup" in options else "1x1"
    engines = pair(layout, "2x1", CHUNKED, mode="push", **options)
    engines.assert_transferred(stream(engines, new_prompt(length), CHUNK)[1])
    engines.assert_drained()


def test_a_stage_writes_a_long_prompt_of_one_chunk_at_once(pair):
    length = 1100
    long = {"max_model_len": 2048, "max_num_batched_tokens": 2048}
    long["hf_overrides"] = {"max_position_embeddings": 2048}
    engines = pair("1x2", "1x1", mode="push", model=Model("FF"), blocks=80, **long)
    engines.assert_transferred(stream(engines, new_prompt(length), length)[1])


@pytest.mark.parametrize(
    ("p", "d"),
    [
        ({"extra": {"stream_kv": False}}, {}),
        ({"host_buffer": True}, {}),
        ({}, {"dcp": 2}),
    ],
    ids=["off", "host buffer", "DCP"],
)
def test_when_all_goes_at_the_end(pair, p, d):
    engines = pair("1x1", "2x1", CHUNKED | p, d, mode="push", model=Model("LL"))
    engines.assert_serves(new_prompt(40))
    reply = register(engines, prompt := new_prompt(LENGTH), "name")
    before = memory(engines.consumer)
    compute(engines, engines.producer.submit(prompt, PREFILL, 1, "name"), 3 * CHUNK)
    Pair(engines.consumer, engines.consumer).run_for_seconds(0.3)
    assert not any(changed(engines.consumer, before))
    engines.assert_transferred(reply)


def test_a_leg_of_another_prompt_gets_no_early_write(pair):
    engines = pair("1x1", "1x1", CHUNKED, mode="push")
    engines.assert_serves(new_prompt(40))
    reply = register(engines, new_prompt(LENGTH), "name")
    before = memory(engines.consumer)
    other = engines.producer.submit(new_prompt(LENGTH), PREFILL, 1, "name")
    compute(engines, other, 3 * CHUNK)
    Pair(engines.consumer, engines.consumer).run_for_seconds(0.3)
    assert not any(changed(engines.consumer, before))
    engines.assert_computed(reply)


def spoil(engine):
    """As if the blocks had been reused under the writes."""
    for worker in engine.workers:
        for cache in worker.caches.values():
            cache.zero_()


@pytest.mark.parametrize("pattern", ["FFFF", "GFGF"])
def test_a_preemption_starts_the_stream_again(pair, pattern):
    engines = pair("1x2", "2x1", CHUNKED, mode="push", model=Model(pattern))
    prefill, reply = stream(engines, new_prompt(LENGTH))
    settle(engines)
    scheduler = engines.producer.scheduler
    with contextlib.suppress(RuntimeError):
        # Blocks of the steps in flight are not yet free.
        scheduler.reset_prefix_cache(reset_running_requests=True)
    assert scheduler.requests[prefill.id].num_preemptions
    spoil(engines.consumer)
    engines.assert_transferred(reply)
    engines.assert_released(prefill)


def test_a_retried_prefill_waits_for_the_aborted_ones_write_and_sends_all(pair):
    engines = pair("1x2", "1x2", CHUNKED, mode="push")
    with in_flight(engines.producer):
        first, reply = stream(engines, new_prompt(LENGTH))
        engines.producer.abort(first)
        name = first.id.rpartition("-")[0]
        retry = engines.prefill(first.prompt, name)
        engines.run_for_seconds(0.3)
        assert not reply.tokens
        spoil(engines.consumer)
    engines.assert_transferred(reply)
    engines.assert_released(retry)


def test_a_retried_decode_leg_gets_all_of_it(pair):
    engines = pair("1x2", "1x2", CHUNKED, mode="push")
    prefill, first = stream(engines, new_prompt(LENGTH))
    retry = register(engines, prefill.prompt, prefill.id.rpartition("-")[0])
    engines.assert_transferred(retry)
    engines.consumer.abort(first)
    engines.assert_released(prefill)


def test_an_aborted_leg_keeps_its_blocks_until_the_early_write_has_ended(pair):
    engines = pair("1x2", "2x1", CHUNKED, mode="push")
    consumer = engines.consumer
    with in_flight(engines.producer):
        prefill, reply = stream(engines, new_prompt(LENGTH))
        consumer.abort(reply)
        Pair(consumer, consumer).run_for_seconds(1.5)
        assert consumer.quarantined_blocks == consumer.used_blocks > 0
    engines.assert_released(prefill)


def test_an_early_write_that_sticks_fails_its_push_and_names_the_peer(pair):
    engines = pair("1x1", "1x1", CHUNKED, mode="push")
    producer = engines.producer
    engines.assert_serves(new_prompt(40))
    with in_flight(producer):
        prefill, reply = stream(engines, new_prompt(LENGTH))
        producer.abort(prefill)
        producer.set_timeout(0.3)
        engines.run_until(lambda: producer.stuck_peers, otherwise="it has no deadline")
        assert not producer.used_blocks and not reply.finish_reason
    engines.assert_failed(reply)
    engines.run_until(lambda: not producer.is_busy())
    assert not producer.stuck_peers
    producer.set_timeout(45)
    engines.assert_serves(new_prompt(100))


def test_the_operator_can_write_off_a_stuck_early_write(pair):
    engines = pair("1x1", "1x1", CHUNKED, mode="push")
    producer = engines.producer
    guards = producer.scheduler.connector.connector_scheduler.guards
    with in_flight(producer):
        producer.abort(stream(engines, new_prompt(LENGTH))[0])
        producer.set_timeout(0.3)
        run_until(lambda: producer.stuck_peers, producer)
        (address,) = guards.quarantine.stuck_addresses
        guards.stuck_peers.answer([msgpack.encode((b"stuck_peers", address))])
        run_until(lambda: not producer.is_busy(), producer)


def test_an_early_write_that_fails_ends_its_push_at_once(pair):
    engines = pair("1x2", "1x2", CHUNKED, mode="push")
    prefill, reply = stream(engines, new_prompt(LENGTH), CHUNK)
    settle(engines)
    mend = engines.producer.break_nixl(1, "transfer")
    compute(engines, prefill, 3 * CHUNK)
    run_until(lambda: reply.finish_reason, engines.consumer)
    engines.assert_failed(reply)
    mend()
    engines.finish(prefill)
    engines.run_until(lambda: engines.producer.end_leases() or engines.producer.sent)
    engines.assert_transferred(stream(engines, new_prompt(LENGTH))[1])
    engines.assert_drained()


def test_a_frozen_decoder_holds_up_no_other(start, start_process):
    producer, healthy = start("1x2", mode="push", **CHUNKED), start("1x1", mode="push")
    sick = Pair(producer, start_process("1x1", mode="push"))
    prompt, params = new_prompt(LENGTH), {"do_remote_prefill": True}
    params |= producer.address | {"remote_request_id": "name"}
    reply = sick.consumer.submit(prompt, params, 4, "name")
    run_until(lambda: all(each._sender.waiting for each in nixl(producer)))
    prefill = producer.submit(prompt, PREFILL, 1, "name")
    compute(sick, prefill, CHUNK)
    run_until(lambda: all(each._remote_agents for each in nixl(producer)))
    sick.consumer.freeze()
    compute(sick, prefill, 3 * CHUNK)
    engines = Pair(producer, healthy)
    engines.assert_transferred(stream(engines, new_prompt(LENGTH))[1])
    sick.consumer.thaw()
    sick.assert_right(reply)
    sick.assert_drained()


def test_an_early_write_holds_up_no_finished_prefill(pair):
    small_share = CHUNKED | {"extra": {"max_peer_share": 0.01}}
    engines = pair("1x1", "1x1", small_share, mode="push")
    producer = engines.producer
    finished = engines.prefill(new_prompt(200))
    with in_flight(producer):
        _, streamed = stream(engines, new_prompt(LENGTH))
        reply = engines.decode(finished)
        push = nixl(producer)[0]._sender.record(finished.id)
        run_until(lambda: push.writing, engines.consumer, otherwise="it waits")
    engines.assert_transferred(reply)
    engines.assert_transferred(streamed)


def test_only_ucx_streams(start):
    # At the top, this would keep the other tests from running without the patch.
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import progress

    config = start("1x1", mode="push").core.vllm_config
    assert progress.streams_kv(config, use_host_buffer=False)
    config.kv_transfer_config.kv_connector_extra_config["backends"] = ["LIBFABRIC"]
    assert not progress.streams_kv(config, use_host_buffer=False)
