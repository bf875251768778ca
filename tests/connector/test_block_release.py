"""The producer frees a request's blocks exactly once, and never early."""

import pytest

from testbed.sim.model import BLOCK_SIZE, answer
from testbed.sim.pair import lag, new_prompt

layouts = pytest.mark.parametrize(
    ("prefill", "decode"), [("1x1", "1x2"), ("2x2", "1x3"), ("1x3:1,5,2", "2x2")]
)


def warm_pair(pair, *args, **options):
    """A pair that has shaken hands, so that a read takes only a few steps."""
    engines = pair(*args, **options)
    engines.assert_serves(new_prompt(10))
    return engines


@layouts
@pytest.mark.parametrize("stage", [0, -1])
def test_a_lagging_stage_holds_the_blocks(pair, prefill, decode, stage):
    engines = pair(prefill, decode)
    prefilled = engines.prefill(new_prompt(100))
    held, late = engines.producer.used_blocks, engines.consumer.stage(stage)
    reply = engines.decode_while_lagging(prefilled, late)
    assert engines.producer.used_blocks == held
    assert not reply.tokens
    lag(late, False)
    engines.assert_transferred(reply)
    engines.assert_released(prefilled)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("decode", ["2x1", "1x2"])
def test_samples_of_one_prompt_read_it_once(pair, caching, decode):
    """With `n` above 1, each sample is a request with the same parameters."""
    engines = warm_pair(pair, "1x1", decode, d={"enable_prefix_caching": caching})
    prefilled = engines.prefill(new_prompt(100))
    late = engines.consumer.workers[-1:]
    lag(late)
    first, *others = (engines.decode(prefilled) for _ in range(3))
    engines.run_for(200)
    assert engines.producer.used_blocks == 4, "freed before a rank has read it"
    lag(late, False)
    engines.assert_transferred(first)
    engines.assert_released(prefilled)
    for reply in others:
        engines.run_until(lambda: reply.finish_reason)  # noqa: B023
        assert reply.tokens == first.tokens
        computed_from = engines.consumer.executor.first_computed[reply.id]
        assert computed_from == (3 * BLOCK_SIZE if caching else 0)


def test_every_sample_that_offers_its_blocks_back_has_a_lease(pair):
    extra = {"bidirectional_kv_xfer": True, "decoder_kv_blocks_ttl": 0}
    engines = pair("1x1", "1x1", extra=extra)
    prefilled = engines.prefill(new_prompt(100))
    replies = [engines.decode(prefilled) for _ in range(2)]
    engines.run_until(lambda: all(reply.finish_reason for reply in replies))
    engines.assert_released(prefilled)


def test_a_sample_outlives_the_one_that_would_have_read(pair):
    engines = warm_pair(pair, "1x1", "1x2")
    prefilled = engines.prefill(new_prompt(100))
    first, second = engines.decode(prefilled), engines.decode(prefilled)
    engines.consumer.abort(first)
    engines.run_until(lambda: second.finish_reason)
    assert second.tokens == answer(second.prompt, 4)
    engines.assert_released(prefilled)


@layouts
def test_partial_prefix_hit(pair, prefill, decode):
    engines = pair(prefill, decode)
    prompt = new_prompt(4 * BLOCK_SIZE)
    engines.assert_serves(prompt)
    cold = engines.consumer.stats["bytes_transferred"]
    engines.assert_serves(new_prompt(6 * BLOCK_SIZE, start=prompt))
    assert engines.consumer.stats["bytes_transferred"] == cold * 6 / 4


@layouts
def test_full_prefix_hit(pair, prefill, decode):
    engines = pair(prefill, decode)
    prompt = new_prompt(4 * BLOCK_SIZE)
    engines.assert_serves(prompt)
    cold = engines.consumer.stats["bytes_transferred"]
    engines.assert_serves_from_cache(prompt)
    assert engines.consumer.stats["bytes_transferred"] == cold


@layouts
def test_abort_before_scheduling(pair, prefill, decode):
    engines = warm_pair(pair, prefill, decode)
    prefilled = engines.prefill(new_prompt(100))
    engines.consumer.abort(engines.decode(prefilled))
    engines.assert_released(prefilled)


@pytest.mark.parametrize(("prefill", "decode"), [("2x1", "1x1"), ("2x2", "1x3")])
def test_abort_of_the_first_request(pair, prefill, decode):
    """The consumer falls idle before its handshake ends."""
    engines = pair(prefill, decode)
    prefilled = engines.prefill(new_prompt(100))
    with engines.consumer.handshakes_held():
        engines.consumer.abort(engines.decode(prefilled))
        engines.run_until(lambda: not engines.consumer.scheduler.has_requests())
    engines.assert_released(prefilled)


@layouts
def test_abort_during_the_read(pair, prefill, decode):
    engines = pair(prefill, decode)
    prefilled = engines.prefill(new_prompt(100))
    late = engines.consumer.stage(-1)
    engines.consumer.abort(engines.decode_while_lagging(prefilled, late))
    engines.run_for(50)
    # The late stage will still read from the one and write to the other.
    assert engines.producer.used_blocks == engines.consumer.used_blocks == 4
    lag(late, False)
    engines.assert_released(prefilled)


@layouts
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_preemption_on_the_consumer(pair, prefill, decode, async_scheduling):
    small = {"blocks": 11, "max_model_len": 256, "async_scheduling": async_scheduling}
    engines = pair(prefill, decode, d=small)
    prefilled = [engines.prefill(new_prompt(90)) for _ in range(3)]
    replies = [engines.decode(leg, max_tokens=80) for leg in prefilled]
    requests = [*engines.consumer.scheduler.requests.values()]
    for reply in replies:
        engines.assert_transferred(reply, count=80)
    assert any(request.num_preemptions for request in requests)
    engines.assert_released(*prefilled)


@layouts
def test_preemption_on_the_producer(pair, prefill, decode):
    engines = pair(prefill, decode, p={"max_num_batched_tokens": 64})
    producer = engines.producer
    prefilled = producer.submit(new_prompt(400), {"do_remote_decode": True}, 1)
    request = producer.scheduler.requests[prefilled.id]
    engines.run_until(lambda: request.num_computed_tokens >= 128)
    producer.scheduler.running.remove(request)
    producer.scheduler._preempt_request(request, 0.0)
    engines.run_until(lambda: prefilled.finish_reason)
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_one_failed_stage_leaves_the_blocks_to_the_lease(pair, policy):
    engines = warm_pair(pair, "1x1", "1x3", policy=policy)
    engines.consumer.break_nixl(1)
    prefilled = engines.prefill(new_prompt(100))
    reply = engines.decode(prefilled)
    if policy == "fail":
        engines.assert_failed(reply)
    else:
        engines.run_until(lambda: reply.finish_reason)
        assert reply.tokens == answer(reply.prompt, 4)
    engines.run_for(50)
    assert engines.producer.used_blocks == 4

    engines.producer.end_leases()
    engines.assert_released(prefilled)


@pytest.mark.parametrize("role", ["kv_producer", "kv_both"])
def test_abort_keeps_blocks_that_a_stage_may_write(start, role):
    engine = start("1x2", role=role)
    reply = engine.submit(new_prompt(100))
    engine.step()
    engine.abort(reply)
    assert engine.core.batch_queue, "the step should still be in the pipeline"
    assert engine.used_blocks == 4, "freed while a stage may write"
    for _ in range(4):
        engine.step()
    assert engine.used_blocks == 0
