"""With `bidirectional_kv_xfer`, a prefill engine reads back the turn before."""

import pytest

from testbed.sim.model import Model, answer
from testbed.sim.pair import new_prompt

BOTH_WAYS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
# Without the proof of input, which would turn a wrong offer into a recomputation.
UNCHECKED = BOTH_WAYS | {"check_input": False}
FIRST_PROMPT = 70
# They end at each place in a step, on both sides of a block's and a window's end.
ANSWERS = range(22, 31)


def first_turn(engines, length, by_stop_token):
    """The decoder's reply, of `length` tokens."""
    while True:
        prompt = new_prompt(FIRST_PROMPT)
        *start, last = answer(prompt, length)
        if last not in start:
            break
    ending = (
        {"max_tokens": 99, "stop": last} if by_stop_token else {"max_tokens": length}
    )
    reply = engines.consumer.submit(prompt, engines.prefill(prompt).params, **ending)
    engines.assert_transferred(reply, length)
    return reply


def second_turn(engines, first):
    """How many tokens of the history the prefill engine did not compute."""
    history = first.prompt + first.tokens
    params = first.params or {"do_remote_decode": True}
    second = engines.producer.submit(new_prompt(150, start=history), params, 1)
    engines.run_until(lambda: second.finish_reason)
    engines.run_until(lambda: not engines.consumer.used_blocks)
    engines.assert_transferred(engines.decode(second))
    # No third turn comes for the blocks that the decoder now keeps.
    engines.run_for(3)
    engines.consumer.end_leases()
    engines.assert_drained()
    return engines.producer.executor.first_computed[second.id]


def turns_read_back(engines):
    """For each way to end a turn, whether the next one read the answer's KV."""
    return [
        second_turn(engines, first_turn(engines, length, by_stop_token))
        >= FIRST_PROMPT + length - 1
        for length in ANSWERS
        for by_stop_token in (True, False)
    ]


@pytest.mark.parametrize("role", ["kv_producer", "kv_both"])
def test_between_stages(pair, role):
    engines = pair("2x2", "1x3", p={"role": role}, extra=BOTH_WAYS)
    assert second_turn(engines, first_turn(engines, 60, False)) == FIRST_PROMPT + 59


@pytest.mark.parametrize("extra", [UNCHECKED, BOTH_WAYS], ids=["unchecked", "checked"])
def test_drafts_in_flight_are_not_offered(pair, extra):
    engines = pair("1x1", "1x1", extra=extra, async_scheduling=True, drafts=3)
    assert all(turns_read_back(engines))


@pytest.mark.matrix
@pytest.mark.parametrize("pattern", ["FFFF", "SFSF", "CFCF"])
@pytest.mark.parametrize("drafts", [0, 3])
def test_async_scheduling_with_stages(pair, pattern, drafts):
    options = {"extra": UNCHECKED, "async_scheduling": True, "drafts": drafts}
    read = turns_read_back(pair("1x2", "2x2", model=Model(pattern), **options))
    # A window that has moved past the last token is not offered.
    assert any(read) if drafts and pattern != "FFFF" else all(read)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_state_that_a_step_is_changing_is_not_offered(pair, vllm_log, is_async):
    options = {"extra": UNCHECKED, "async_scheduling": is_async}
    engines = pair("1x1", "1x1", model=Model("MFMF"), **options)
    assert second_turn(engines, first_turn(engines, 30, False)) == FIRST_PROMPT + 29
    assert (first_turn(engines, 30, True).params is None) == is_async
