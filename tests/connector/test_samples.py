"""A request with `n` above 1 moves its prompt once, and frees the prefill at once."""

import pytest

from testbed.sim.engine import samples
from testbed.sim.model import BLOCK_SIZE
from testbed.sim.pair import Pair, new_prompt

PREFILL = {"do_remote_decode": True}
modes = pytest.mark.parametrize("mode", ["pull", "push"])


def submit(engine, prompt, n, *how):
    return [engine.add(prompt, *sample) for sample in samples(n, *how)]


def assert_shared(engines, first, *others):
    engines.assert_transferred(first)
    for reply in others:
        engines.assert_right(reply)
        assert engines.consumer.executor.first_computed[reply.id] == 3 * BLOCK_SIZE


@modes
def test_only_the_first_sample_offers_its_blocks(pair, mode):
    engines, prompt = pair("1x2", "2x1", mode=mode), new_prompt(100)
    prefilled, *extra = submit(engines.producer, prompt, 3, PREFILL, 1)
    engines.run_until(lambda: all(each.finish_reason for each in (prefilled, *extra)))
    assert [each.params for each in extra] == [None, None]
    assert_shared(engines, *submit(engines.consumer, prompt, 3, prefilled.params))
    engines.assert_released(prefilled)


@modes
def test_samples_on_two_data_parallel_engines(pair, start, mode):
    engines, prompt = pair("1x1", "1x1", mode=mode), new_prompt(100)
    other = Pair(engines.producer, start("1x1", mode=mode))
    prefilled = engines.prefill(prompt)
    first, second = samples(2, prefilled.params)
    other.assert_computed(other.consumer.add(prompt, *second))
    other.run_for(50)
    engines.assert_transferred(engines.consumer.add(prompt, *first))
    engines.assert_released(prefilled)


@pytest.mark.parametrize("prefills", [1, 3])
@pytest.mark.parametrize("more", [{}, {"transfer_id": "one"}], ids=["unnamed", "named"])
def test_both_legs_of_a_push_at_once(pair, prefills, more):
    """A router may or may not pass `n` on to the prefill."""
    engines, prompt = pair("1x2", "1x2", mode="push"), new_prompt(100)
    params = {"do_remote_prefill": True, "remote_request_id": "x"} | more
    replies = submit(
        engines.consumer, prompt, 3, engines.producer.address | params, 4, "x"
    )
    if prefills == 1:
        prefilled = engines.producer.submit(prompt, PREFILL | more, 1, "x")
    else:
        prefilled, *_ = submit(
            engines.producer, prompt, prefills, PREFILL | more, 1, "x"
        )
    assert_shared(engines, *replies)
    engines.assert_released(prefilled)


def test_only_the_first_sample_keeps_its_blocks_for_another_turn(pair):
    engines = pair("1x1", "1x1", extra={"bidirectional_kv_xfer": True})
    prefilled = engines.prefill(new_prompt(100))
    replies = submit(engines.consumer, prefilled.prompt, 3, prefilled.params)
    assert_shared(engines, *replies)
    assert [bool(reply.params) for reply in replies] == [True, False, False]
    assert engines.consumer.used_blocks == 4
