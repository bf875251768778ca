"""With both legs of a push sent at once and no fault, no request fails or stalls."""

import itertools
import time
from unittest.mock import patch

import pytest

from testbed.sim.pair import UNPROVEN, new_prompt

pytestmark = pytest.mark.matrix
# Heartbeats come each second, and extend a lease by four.
LEASE = 6


def queueing(engine):
    """A context in which the engine starts no request, as if it were full."""
    return patch.object(
        engine.scheduler.connector,
        "get_num_new_matched_tokens",
        return_value=(None, False),
    )


@pytest.mark.parametrize("layout", ["1x1", pytest.param("2x2", marks=pytest.mark.slow)])
def test_a_leg_that_queues_keeps_its_lease(pair, layout):
    options = {"mode": "push", "ids": True, "extra": {"kv_lease_duration": LEASE}}
    engines = pair(layout, layout, **options)
    engines.assert_serves(new_prompt(10))
    prompt, name = new_prompt(100), "with,a comma"
    with queueing(engines.consumer):
        reply = engines.decode_early(prompt, name)
        prefilled = engines.prefill(prompt, name)
        engines.run_for_seconds(LEASE + 1)
        assert engines.producer.used_blocks, "the lease ended"
    engines.assert_transferred(reply)
    engines.assert_released(prefilled)


@pytest.mark.parametrize(("prefill", "decode"), [("1x1", "1x1"), ("2x2", "1x3")])
def test_two_requests_in_opposite_order(pair, prefill, decode):
    """Each takes 14 of a pool's 24 blocks. No lease ends, which would free one."""
    engines = pair(prefill, decode, mode="push", blocks=25)
    prompts = {name: new_prompt(420) for name in "ab"}
    leg = {"do_remote_decode": True}
    prefills = [engines.producer.submit(prompts[n], leg, 1, n) for n in "ab"]
    second, first = (engines.decode_early(prompts[name], name) for name in "ba")
    engines.assert_computed(second)
    engines.assert_transferred(first)
    engines.finish(prefills[1])
    engines.assert_released(*prefills)
    causes = {key for key in +engines.consumer.stats if key.startswith("failure:")}
    assert causes == {"failure:producer_full"}


def test_a_prefill_that_queues_behind_running_work_is_waited_for(pair):
    engines = pair("1x2", "1x2", mode="push", blocks=25)
    busy = engines.producer.submit(new_prompt(400), max_tokens=100)
    prompt = new_prompt(420)
    engines.producer.submit(prompt, {"do_remote_decode": True}, 1, "name")
    reply = engines.decode_early(prompt, "name")
    # Each turn takes long enough that the wait outlasts a producer's patience.
    engines.run_until(lambda: time.sleep(0.015) or busy.finish_reason)
    engines.assert_transferred(reply)


@pytest.mark.parametrize(
    ("lacks", "counted"),
    [
        ({"push_absent"}, [249, 250]),
        ({"push_absent", "push_model_proof"}, range(249, 252)),
    ],
)
def test_an_older_producer_counts_through_the_states_that_are_now_taken(
    pair, lacks, counted
):
    engines = pair("1x1", "1x1", mode="push", d=UNPROVEN)
    first = engines.prefill(new_prompt(10), "first")
    engines.assert_transferred(engines.decode_early(first.prompt, "first"))
    (producer,), (consumer,) = (
        [worker.connector.connector_worker for worker in engine.workers]
        for engine in (engines.producer, engines.consumer)
    )
    (engine_id,) = consumer._remote_agents
    consumer._peers[engine_id].capabilities -= lacks
    states = itertools.cycle(counted)
    producer._sender._waiting_state = lambda _: next(states)
    prompt = new_prompt(100)
    with queueing(engines.producer):
        engines.producer.submit(prompt, {"do_remote_decode": True}, 1, "name")
        reply = engines.decode_early(prompt, "name")
        engines.run_for_seconds(2)
        assert not reply.tokens
    engines.assert_transferred(reply)


@pytest.mark.parametrize("layout", ["1x1", "2x2"])
def test_a_leg_whose_prefill_has_expired_does_not_wait_out_the_timeout(pair, layout):
    """A decoder that was frozen has a whole queue of these."""
    engines = pair(layout, layout, mode="push")
    engines.prefill(prompt := new_prompt(100), "late")
    engines.run_for(20)
    engines.producer.end_leases()
    engines.assert_drained()
    engines.assert_computed(engines.decode_early(prompt, "late"))
    assert engines.consumer.stats["failure:lease_expired"]

    retry = engines.decode_early(prompt := new_prompt(100), "late")
    engines.prefill(prompt, "late")
    engines.assert_transferred(retry)
