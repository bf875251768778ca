"""An operator can tell what failed, where and for whom."""

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt


def test_a_failure_is_counted_by_its_cause(pair):
    engines = pair("1x1", "1x1")
    engines.consumer.break_nixl(0)
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert engines.consumer.stats["failure:transfer_setup_failed"] == 1, "no cause"


def test_a_failure_is_counted_and_logged(pair, vllm_log):
    engines = pair("1x3", "1x2")
    engines.consumer.break_nixl(1)
    prefilled = engines.prefill(new_prompt(100))
    reply = engines.decode(prefilled)
    engines.assert_failed(reply)
    assert engines.consumer.stats["failure:transfer_setup_failed"] == 1
    (line,) = (m for m in vllm_log.messages if "NIXL transfer failure" in m)
    peer = prefilled.params["remote_engine_id"]
    for fact in (reply.id, peer, "'pp_rank': 1", "'remote_pp_ranks': [1, 2]"):
        assert fact in line


def test_a_connector_may_have_its_failed_load_recomputed(pair):
    """Although the engine's policy is to fail."""
    engines = pair("1x1", "1x1", model=Model("SFSF"), policy="fail")
    engines.consumer.scheduler.connector.recomputes_failed_load = lambda *_: True
    engines.consumer.break_nixl(0)
    engines.assert_computed(engines.decode(engines.prefill(new_prompt(100))))
