"""An operator can tell what failed, where and for whom."""

from tests.testbed.sim.pair import new_prompt


def test_a_failure_is_counted_and_logged(pair, vllm_log):
    engines = pair("1x3", "1x2")

    def refuse(*_, **__):
        raise OSError("the network card is gone")

    broken = engines.consumer.stage(1)[0].connector.connector_worker
    broken.nixl_wrapper.make_prepped_xfer = refuse
    prefilled = engines.prefill(new_prompt(100))
    reply = engines.decode(prefilled)
    engines.assert_failed(reply)
    assert engines.consumer.stats["failure:transfer_setup_failed"] == 1
    (line,) = (m for m in vllm_log.messages if "NIXL transfer failure" in m)
    peer = prefilled.params["remote_engine_id"]
    for fact in (reply.id, peer, "'pp_rank': 1", "'remote_pp_ranks': [1, 2]"):
        assert fact in line
