"""An engine on a Ray cluster of two hosts, and its peer on a third."""

import pytest
import requests

from testbed import pairs, provision, trees
from testbed.engines import StartError
from testbed.hosts import Host
from testbed.two_hosts import (
    ON_THE_DRIVER,
    RAY,
    REPORTING,
    assert_store_variables,
)


@pytest.mark.parametrize("mode", ["pull", pytest.param("push", marks=pytest.mark.slow)])
def test_an_engine_that_spans_hosts_on_either_side(across, launch, mode):
    spanning = across("1x2", mode=mode, env=ON_THE_DRIVER, args=[*RAY, REPORTING])
    with Host("peer") as host:
        peer = launch("1x2:1,5", mode=mode, host=host)
        pairs.assert_pair_works(spanning.wait(), peer.wait())
        pairs.assert_pair_works(peer, spanning)
    assert_store_variables(spanning)


@pytest.mark.slow
def test_store_variables_reach_data_parallel_actors(across):
    args = ["-dp=2", "-dpl=1", "-dpb=ray", "-dpa={head}", "-asc=1", REPORTING]
    engine = across("1x1", role=None, env=ON_THE_DRIVER, args=args).wait()
    assert_store_variables(engine)


@pytest.mark.parametrize(
    "patches", ["none", pytest.param("fewer", marks=pytest.mark.slow)]
)
def test_a_node_with_another_patch_set(across, patches):
    if patches == "none":
        tree, digest = provision.stock_tree(), "no patches"
    else:
        tree = trees.patched_tree(without=["pp-decode-cadence"])
        digest = trees.series().without(["pp-decode-cadence"]).digest
    engine = across("1x2", second_tree=tree, role=None)
    with pytest.raises(StartError, match=rf"node second \([\d.]+\) has {digest}"):
        engine.wait()


@pytest.mark.parametrize("mode", ["pull", pytest.param("push", marks=pytest.mark.slow)])
def test_a_side_channel_on_localhost(launch, mode):
    forgotten = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "localhost"}
    with Host("one") as one, Host("other") as other:
        engines = [
            launch("1x1", mode=mode, host=one, env=forgotten),
            launch("1x1", mode=mode, host=other),
        ]
        # In push mode the producer dials too.
        for producer, consumer in [engines, engines[::-1]][: 1 + (mode == "push")]:
            with pytest.raises(requests.HTTPError, match="500"):
                pairs.disaggregate(producer.wait(), consumer.wait(), [5] * 40)
            assert "set VLLM_NIXL_SIDE_CHANNEL_HOST on it" in consumer.log
            consumer.complete([5])
            assert consumer.metric("nixl_failures_total")
