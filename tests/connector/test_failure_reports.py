"""An operator can tell what failed, where and for whom."""

from testbed.sim.pair import new_prompt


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
