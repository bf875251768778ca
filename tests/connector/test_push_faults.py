"""Both sides of a push learn when it will not happen."""

import math
import time
import uuid

import pytest

from testbed.sim.model import BLOCK_SIZE
from testbed.sim.pair import Pair, new_prompt

NO_BOARD = {"status_board": False}


@pytest.mark.parametrize("call", ["make_prepped_xfer", "transfer"])
@pytest.mark.parametrize(("prefill", "decode"), [("1x1", "1x1"), ("1x2", "2x2")])
def test_a_failed_write_is_reported(pair, call, prefill, decode):
    engines = pair(prefill, decode, mode="push", ids=True)
    engines.assert_serves(new_prompt(10))
    mend = engines.producer.break_nixl(-1, call)
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    engines.assert_drained()
    mend()
    engines.assert_serves(new_prompt(100))


def test_an_error_between_the_writes_to_two_ranks(pair, monkeypatch):
    engines = pair("1x1", "2x1", mode="push", ids=True)
    engines.assert_serves(new_prompt(10))
    worker = engines.producer.workers[0].connector.connector_worker
    write = worker._xfer_blocks

    def write_to_the_first(remote_rank, **others):
        if remote_rank:
            raise ValueError("these blocks do not pair")
        return write(remote_rank=remote_rank, **others)

    with monkeypatch.context() as patch:
        patch.setattr(worker, "_xfer_blocks", write_to_the_first)
        engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
        engines.assert_drained()
    engines.assert_serves(new_prompt(100))


def test_a_failed_handshake_in_reverse_is_reported(pair):
    engines = pair("1x2", "1x2", mode="push")
    scheduler = engines.consumer.scheduler.connector.connector_scheduler
    scheduler.side_channel_port = engines.producer.address["remote_port"]
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    engines.assert_drained()


def test_an_early_abort_frees_the_prefill(pair):
    engines = pair("2x2", "1x3", mode="push")
    prefilled = engines.prefill(new_prompt(100))
    engines.consumer.abort(engines.decode(prefilled))
    engines.assert_released(prefilled)


def test_an_abort_during_the_handshake_frees_the_prefill(pair):
    engines = pair("2x2", "1x3", mode="push")
    prefilled = engines.prefill(new_prompt(100))
    with engines.consumer.handshakes_held():
        reply = engines.decode(prefilled)
        engines.run_until(lambda: engines.consumer.used_blocks)
        engines.consumer.abort(reply)
        engines.run_until(lambda: not engines.consumer.is_busy())
    engines.assert_released(prefilled)


def test_a_rank_that_refuses_does_not_leave_the_others_waiting(pair):
    """Ranks find at different moments that a producer is no longer stalled."""
    engines = pair("1x1", "2x1", mode="push", policy="recompute")
    engines.assert_serves(new_prompt(10))
    late = engines.consumer.workers[1].connector.connector_worker
    (agents,) = late._remote_agents.values()
    late._receiver.stalled_writers = lambda: set(agents.values())
    engines.assert_right(engines.decode(engines.prefill(new_prompt(100))))
    engines.assert_drained()
    assert not engines.consumer.stats["failure:timeout"]


def test_a_broken_connection_fails_all_its_pushes_at_once(pair):
    """It is not made anew, and new requests are refused, while any is waiting."""
    engines = pair("1x1", "1x1", mode="push")
    engines.assert_serves(new_prompt(10))
    replies = [engines.decode_early(new_prompt(100), name) for name in "ab"]
    pushes = engines.consumer.workers[0].connector.connector_worker._receiver.pushes
    engines.run_until(lambda: sum(bool(p.writers) for p in pushes.values()) == 2)
    pushes[replies[1].id].next_ask = math.inf
    engines.consumer.break_nixl(0, "initialize_xfer")
    for reply in replies:
        engines.assert_failed(reply)
    assert engines.consumer.stats["failure:peer_disconnected"] == 2


def test_a_full_hit_frees_a_prefill_that_ends_later(pair):
    engines = pair("1x2", "1x2", mode="push")
    prompt, name = new_prompt(2 * BLOCK_SIZE), uuid.uuid4().hex
    engines.assert_serves(prompt)
    params = engines.producer.address | {"remote_request_id": name}
    params |= {"do_remote_prefill": True, "remote_num_tokens": len(prompt)}
    reply = engines.consumer.submit([*prompt, 1], params, 4, name)
    engines.assert_transferred(reply)
    engines.assert_released(engines.prefill(prompt, name))


def test_an_aborted_registration_does_not_take_the_retrys_prefill(pair):
    engines = pair("1x1", "2x2", mode="push")
    engines.assert_serves(new_prompt(10))
    prompt, name = new_prompt(100), uuid.uuid4().hex
    aborted = engines.decode_early(prompt, name)
    engines.run_for(100)
    engines.consumer.abort(aborted)
    engines.assert_drained()
    prefilled = engines.prefill(prompt, name)
    engines.run_for(100)
    engines.assert_transferred(engines.decode_early(prompt, name))
    engines.assert_released(prefilled)


@pytest.mark.parametrize("side", ["p", "d"])
def test_without_a_board_the_write_ends_an_aborted_requests_quarantine(pair, side):
    engines = pair("1x2", "1x1", mode="push", **{side: {"extra": NO_BOARD}})
    engines.assert_serves(new_prompt(10))
    prompt, name = new_prompt(100), uuid.uuid4().hex
    aborted = engines.decode_early(prompt, name)
    engines.run_for(100)
    engines.consumer.abort(aborted)
    engines.run_until(lambda: engines.consumer.quarantined_blocks)
    engines.prefill(prompt, name)
    engines.assert_drained()


def test_a_registration_whose_prefill_never_comes(pair):
    engines = pair("1x2", "1x2", mode="push", extra={"kv_transfer_timeout": 1})
    prompt, name = new_prompt(100), uuid.uuid4().hex
    engines.assert_failed(engines.decode_early(prompt, name))
    engines.assert_drained()
    engines.prefill(prompt, name)
    engines.run_for(100)
    caches = engines.consumer.workers[0].caches.values()
    assert not any(cache.any() for cache in caches)


def test_a_prefill_that_is_queued_for_longer_than_the_timeout(pair):
    engines = pair("1x1", "1x2", mode="push")
    engines.assert_serves(new_prompt(10))
    for engine in (engines.producer, engines.consumer):
        engine.set_timeout(3)
    scheduler, name = engines.producer.scheduler, uuid.uuid4().hex
    budget, scheduler.max_num_scheduled_tokens = scheduler.max_num_scheduled_tokens, 0
    prefilled = engines.producer.submit(
        new_prompt(100), {"do_remote_decode": True}, 1, name
    )
    reply = engines.decode_early(prefilled.prompt, name)
    engines.run_for_seconds(4)
    assert not prefilled.finish_reason
    scheduler.max_num_scheduled_tokens = budget
    engines.assert_transferred(reply)


@pytest.mark.parametrize("first", ["1x1", "1x2"])
def test_two_engines_push_to_each_other(pair, first):
    engines = pair(first, "2x1", mode="push", ids=True)
    for _ in range(2):
        engines.assert_serves(new_prompt(100))
        engines = Pair(engines.consumer, engines.producer, ids=True)


@pytest.mark.matrix
def test_a_registration_must_be_fresh(pair):
    """Its consumer may have been cut off, and have taken the producer for dead."""
    engines = pair("1x1", "1x1", mode="push")
    engines.assert_serves(new_prompt(10))
    prompt, name = new_prompt(100), uuid.uuid4().hex
    reply = engines.decode_early(prompt, name)
    engines.run_for(100)
    time.sleep(5.2)
    alone = Pair(engines.producer, engines.producer)
    alone.prefill(prompt, name)
    alone.run_for(100)
    assert engines.producer.used_blocks == 4
    engines.assert_transferred(reply)


def test_samples_that_each_have_a_prefill(pair):
    engines = pair("1x1", "1x2", mode="push")
    params = engines.producer.address | {"do_remote_prefill": True}
    params["remote_request_id"] = "shared"
    prompt, names = new_prompt(100), ["0_shared", "1_shared"]
    replies = [engines.consumer.submit(prompt, params, 4, name) for name in names]
    prefilled = [engines.prefill(prompt, name) for name in names]
    for reply in replies:
        engines.assert_right(reply)
    engines.assert_released(*prefilled)
