"""A push producer writes to each decode stage once, when that stage is ready."""

import uuid
from unittest.mock import Mock

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import UNPROVEN, lag, new_prompt


@pytest.mark.parametrize("stage", [0, -1])
@pytest.mark.parametrize(("prefill", "decode"), [("1x1", "1x2"), ("2x2", "1x3")])
def test_a_lagging_stage_is_written_when_it_registers(pair, prefill, decode, stage):
    engines = pair(prefill, decode, mode="push")
    prefilled = engines.prefill(new_prompt(100))
    late = engines.consumer.stage(stage)
    reply = engines.decode_while_lagging(prefilled, late)
    assert engines.producer.used_blocks == 4
    assert not any(cache.any() for worker in late for cache in worker.caches.values())
    lag(late, False)
    engines.assert_transferred(reply)
    engines.assert_released(prefilled)


@pytest.mark.parametrize("decode", ["2x1", "2x2"])
def test_a_rank_that_lags_behind_its_sibling(pair, decode):
    engines = pair("1x2", decode, mode="push")
    engines.assert_serves(new_prompt(10))
    prefilled = engines.prefill(new_prompt(100))
    (late,) = engines.consumer.workers[-1:]
    for cache in late.caches.values():
        cache.zero_()
    lag([late])
    reply = engines.decode(prefilled)
    engines.run_for(100)
    assert not any(cache.any() for cache in late.caches.values())
    lag([late], False)
    engines.assert_transferred(reply)
    engines.assert_released(prefilled)


def test_the_decode_leg_may_come_first(pair):
    engines = pair("2x2", "2x3", mode="push")
    earlier = engines.prefill(new_prompt(10))
    engines.assert_transferred(engines.decode(earlier))
    params = engines.producer.address
    name, prompt = uuid.uuid4().hex, new_prompt(100)
    params |= {"do_remote_prefill": True, "remote_request_id": name}
    reply = engines.consumer.submit(prompt, params, name=name)
    engines.run_for(100)
    prefilled = engines.prefill(prompt, name)
    engines.assert_transferred(reply)
    engines.assert_released(earlier, prefilled)


def test_a_late_duplicate_registration_is_not_written_to(pair):
    """It names blocks that the decoder may have given to another request."""
    engines = pair("1x1", "2x1", mode="push")
    agent = engines.consumer.workers[-1].connector.connector_worker.nixl_wrapper
    agent.send_notif = Mock(wraps=agent.send_notif)
    name = uuid.uuid4().hex
    prefilled = engines.prefill(new_prompt(100), name)
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)
    for call in [*agent.send_notif.call_args_list]:
        agent.send_notif(*call.args, **call.kwargs)

    retried = engines.prefill(new_prompt(100), name)
    engines.run_for(100)
    assert engines.producer.used_blocks == 4
    engines.assert_transferred(engines.decode(retried))


def test_a_producer_that_cannot_push_by_stage_fails_the_load(pair, vllm_log):
    engines = pair("1x2", "1x2", mode="push")
    engines.producer.leave_out_of_handshake("capabilities")
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "cannot push to a pipeline-parallel consumer. Upgrade it" in vllm_log.text


def test_what_an_older_producer_would_get_wrong_is_refused(pair, vllm_log):
    engines = pair("1x1", "1x1", mode="push", model=Model("SFSF"), d=UNPROVEN, ids=True)
    engines.producer.leave_out_of_handshake("capabilities")
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(95))))
    assert "Upgrade it, or use NixlConnector" in vllm_log.text
