"""A pair with stages still works, and is still guarded, after a sleep or a restore.

These tests make the calls to the connector that vLLM's GPU worker makes. Freeing the
memory and saving the process need CUDA, and are left out.
"""

import pytest

from testbed.sim.engine import SimEngine, sleep_mode
from testbed.sim.model import Model
from testbed.sim.pair import Pair, new_prompt

SLEEPS = {"enable_sleep_mode": True}
# The pool holds one prompt, so the next one takes its blocks.
TIGHT = {"blocks": 5, "max_model_len": 128, "enable_prefix_caching": False}


def sleep_and_wake(engine):
    engine.sleep()
    engine.wake_up()


pauses = pytest.mark.parametrize("pause", [sleep_and_wake, SimEngine.checkpoint])


@pytest.fixture(autouse=True)
def on_a_platform_that_sleeps():
    with sleep_mode():
        yield


def assert_a_retry_is_caught(engines, vllm_log):
    """Only the producer's board can show this to a decoder that did not read first."""
    prefilled = engines.prefill(new_prompt(100))
    engines.run_for(10)
    engines.producer.end_leases()
    other = engines.prefill(new_prompt(100))
    engines.assert_failed(engines.decode(prefilled))
    assert "no longer holds this request's KV" in vllm_log.text
    engines.assert_transferred(engines.decode(other))


@pauses
@pytest.mark.parametrize("side", ["producer", "consumer"])
def test_the_status_board_survives(pair, vllm_log, pause, side):
    engines = pair("2x2", "1x3:3,2,3", model=Model("FFF--FFF"), **SLEEPS, **TIGHT)
    engines.assert_serves(new_prompt(100))
    pause(getattr(engines, side))
    engines.assert_serves(new_prompt(100))
    assert_a_retry_is_caught(engines, vllm_log)


def test_engines_that_start_prepared_for_a_checkpoint(pair, vllm_log):
    """They have no NIXL agent until the restore."""
    options = {"checkpoint_prepare_on_startup": True, "model": Model("FFF--FFF")}
    engines = pair("1x3:3,2,3", "2x2", **options, **SLEEPS, **TIGHT)
    engines.producer.checkpoint()
    engines.consumer.checkpoint()
    engines.assert_serves(new_prompt(100))
    assert_a_retry_is_caught(engines, vllm_log)


def test_a_prefill_that_a_sleep_has_discarded_is_not_vouched_for(pair):
    engines = pair("1x2", "1x2", **SLEEPS)
    prefilled = engines.prefill(new_prompt(100))
    engines.run_for(10)
    engines.producer.executor.collective_rpc("discard_kv_caches")
    engines.producer.wake_up()
    engines.assert_failed(engines.decode(prefilled))


@pytest.mark.matrix
@pauses
def test_the_quarantine_survives(start, start_process, pause):
    consumer = start("1x2", **SLEEPS)
    engines = Pair(start_process("1x2"), consumer)
    pause(consumer)
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(10))))
    prefilled = engines.prefill(new_prompt(100))
    engines.run_for(50)
    engines.producer.freeze()
    consumer.set_timeout(1)
    engines.assert_failed(engines.decode(prefilled))
    engines.run_until(lambda: consumer.used_blocks == consumer.quarantined_blocks == 4)

    # The engine waits for this to end before it sleeps. Its workers make sure.
    assert consumer.is_busy()
    with pytest.raises(RuntimeError, match="may still write to it"):
        consumer.executor.collective_rpc("discard_kv_caches")
    engines.producer.thaw()
    consumer.set_timeout(45)
    pause(consumer)
    assert consumer.used_blocks == consumer.quarantined_blocks == 0
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(100))))


def test_push_is_refused_at_start_up(start):
    with pytest.raises(ValueError, match="Remove --enable-sleep-mode"):
        start("1x2", mode="push", **SLEEPS)
