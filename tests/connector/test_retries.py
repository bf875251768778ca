"""A decode request that is sent again gets the right tokens or an error."""

import pytest

from testbed.engines.servers import free_port
from testbed.sim.pair import Pair, lag, new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])
# The pool holds one prompt, so the next one takes its blocks.
TIGHT = {"blocks": 5, "max_model_len": 128, "enable_prefix_caching": False}


@pytest.mark.parametrize("decoder", ["same", "another"])
@modes
def test_a_retry_after_the_blocks_are_reused(pair, start, vllm_log, mode, decoder):
    engines = pair("1x2", "1x1", mode=mode, role="kv_producer", **TIGHT)
    prefilled = engines.prefill(new_prompt(100))
    engines.assert_transferred(engines.decode(prefilled))
    other = engines.prefill(new_prompt(100))
    if decoder == "another":
        engines = Pair(engines.producer, start("1x1", mode=mode))
    engines.assert_failed(engines.decode(prefilled))
    assert "To retry a request, repeat its prefill too" in vllm_log.text
    engines.assert_transferred(engines.decode(other))
    engines.assert_drained()


@modes
def test_a_retry_is_recomputed_if_that_is_the_policy(pair, mode):
    engines = pair("2x2", "1x3", mode=mode, policy="recompute", **TIGHT)
    prefilled = engines.prefill(new_prompt(100))
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_serves(new_prompt(100))
    engines.assert_right(engines.decode(prefilled))
    engines.assert_drained()


@modes
def test_two_decoders_at_once(pair, start, mode):
    """The first stages of the two must not count as one whole reader."""
    first = pair("1x1", "1x2", mode=mode, **TIGHT)
    second = Pair(first.producer, start("1x2", mode=mode))
    for engines in (first, second):
        engines.assert_serves(new_prompt(10))
    prefilled = first.prefill(new_prompt(100))
    winner = first.decode_while_lagging(prefilled, first.consumer.stage(1))
    lag(second.consumer.stage(1))
    loser = second.decode(prefilled)
    second.run_for(100)
    assert first.producer.used_blocks == 4

    lag(first.consumer.stage(1), False)
    first.assert_transferred(winner)
    first.assert_serves(new_prompt(100))
    lag(second.consumer.stage(1), False)
    second.assert_failed(loser)
    second.assert_drained()


@modes
def test_a_lease_that_ends_sooner_than_the_decoder_thinks(pair, mode):
    """As when its heartbeats are lost."""
    engines = pair("1x2", "1x2", mode=mode, **TIGHT)
    prefilled = engines.prefill(new_prompt(100))
    engines.run_for(10)
    engines.producer.end_leases()
    other = engines.prefill(new_prompt(100))
    engines.assert_failed(engines.decode(prefilled))
    engines.assert_transferred(engines.decode(other))
    engines.assert_drained()


def test_blocks_that_are_reused_during_the_read(pair):
    engines = pair("1x1", "1x1", **TIGHT)
    engines.assert_serves(new_prompt(10))
    prefilled = engines.prefill(new_prompt(100))
    agent = engines.consumer.workers[0].connector.connector_worker.nixl_wrapper

    def transfer_late(handle):
        del agent.transfer
        engines.producer.step()
        engines.producer.end_leases()
        Pair(engines.producer, engines.producer).prefill(new_prompt(100))
        return agent.transfer(handle)

    agent.transfer = transfer_late
    engines.assert_failed(engines.decode(prefilled))


@pytest.mark.matrix
@pytest.mark.parametrize("engine_id", [None, "fixed"])
@modes
def test_a_retry_after_the_producer_restarts(start, start_process, mode, engine_id):
    options = {"mode": mode, "port": free_port(), "engine_id": engine_id, **TIGHT}
    engines = Pair(start_process("1x2", **options), start("1x2", mode=mode))
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(10))))
    prefilled = engines.prefill(new_prompt(100))
    engines.producer.kill()
    engines.producer = start_process("1x2", **options)
    other = engines.prefill(new_prompt(100))
    for _ in range(2):
        engines.assert_failed(engines.decode(prefilled))
    engines.assert_transferred(engines.decode(other))
    engines.assert_drained()


def test_a_decoder_refuses_its_own_repeat_to_an_older_producer(pair, vllm_log):
    older = {"extra": {"status_board": False}}
    engines = pair("1x3", "1x2", p=older, **TIGHT)
    prefilled = engines.prefill(new_prompt(100))
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_serves(new_prompt(100))
    engines.assert_failed(engines.decode(prefilled))
    # Each decode worker meets two agents, and warns once. The rig's workers share a
    # process, so one worker's warning may or may not silence the other's.
    assert vllm_log.text.count("cannot confirm that it still holds") in (1, 2)


def test_samples_of_one_prompt_share_a_push(pair):
    engines = pair("1x2", "1x2", mode="push")
    prefilled = engines.prefill(new_prompt(100))
    for reply in [engines.decode(prefilled) for _ in range(3)]:
        engines.assert_right(reply)
    engines.assert_released(prefilled)


def test_a_second_turn_whose_blocks_are_gone_is_recomputed(pair):
    extra = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
    engines = pair("1x2", "1x2", policy="recompute", extra=extra)
    first = engines.decode(engines.prefill(new_prompt(70)), max_tokens=60)
    engines.assert_transferred(first, count=60)
    engines.run_for(10)
    engines.consumer.end_leases()
    engines.assert_drained()
    prompt = new_prompt(200, start=first.prompt + first.tokens)
    engines.assert_right(engines.producer.submit(prompt, first.params, 1), 1)
