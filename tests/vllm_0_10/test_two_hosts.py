"""Engines on Ray clusters of two hosts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.engines.hosts import Host
from testbed.engines.servers import StartError
from testbed.engines.two_hosts import (
    ON_THE_DRIVER,
    RAY,
    REPORTING,
    assert_store_variables,
)
from testbed.judges import pairs
from testbed.setup import provision
from testbed.v0_10.pairs import assert_pair_works, not_computed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("layout", "other"), [("1x2", "1x2:1,5"), ("2x1", "2x2")])
def test_an_engine_that_spans_hosts_on_either_side(across, launch, layout, other):
    spanning = across(layout)
    with Host("peer") as host:
        peer = launch(other, host=host)
        assert_pair_works(spanning.wait(), peer.wait())
        assert_pair_works(peer, spanning)


def test_store_variables_reach_workers(across):
    engine = across("1x2", role=None, env=ON_THE_DRIVER, args=[*RAY, REPORTING])
    assert_store_variables(engine.wait())


def assert_both_ranks_prefill(producer, consumer):
    """Until the consumer has loaded KV from each."""
    case, addresses = producer.model.cases[-2], {}
    for attempt in range(20):
        with ThreadPoolExecutor(4) as pool:
            names = [f"{attempt}-{i}" for i in range(4)]
            legs = pool.map(
                lambda name: pairs.prefill(producer, case.prompt, name), names
            )
        for name, params in zip(names, legs):
            reply = consumer.complete(case.prompt, params, request_id=name)
            assert pairs.is_right(reply, case)
            assert not_computed(reply) == len(case.prompt) - 1
            address = params["remote_host"], params["remote_port"]
            addresses[address] = params["remote_engine_id"]
        if len(addresses) == 2:
            break
    assert len(set(addresses.values())) == 2
    return addresses


def test_data_parallel_ranks_with_stages(launch):
    producer, consumer = launch("1x2", args=["-dp=2"]), launch("1x3")
    assert_both_ranks_prefill(producer.wait(), consumer.wait())


def test_data_parallel_ranks_on_two_hosts(across, launch):
    args = ["-dp=2", "-dpl=1", "-dpb=ray", "-dpa={head}", REPORTING]
    # Ray's actors would inherit the driver's address.
    producer = across("1x1", env=ON_THE_DRIVER | {"VLLM_HOST_IP": ""}, args=args)
    with Host("peer") as host:
        consumer = launch("1x2", host=host)
        addresses = assert_both_ranks_prefill(producer.wait(), consumer.wait())
    assert len({host for host, _ in addresses}) == 2
    assert_store_variables(producer)


def test_an_unpatched_node(across):
    engine = across("1x2", second_tree=provision.stock_tree(), role=None)
    with pytest.raises(StartError, match=r"node second \([\d.]+\) has no patches"):
        engine.wait()
