"""A cluster can be patched one engine at a time."""

import itertools

import pytest
import requests

from testbed.engines.servers import wait_until
from testbed.judges import pairs
from testbed.setup import provision, trees

UNPROVEN = {"kv_connector_extra_config": {"check_input": False}}


def test_stock_and_patched_engines_feed_each_other(launch, stagewise):
    stock = {"tree": provision.stock_tree()}
    stock_producer = launch("1x2:4,2", role="kv_producer", **stock)
    stock_consumer = launch("1x1", role="kv_consumer", **stock)
    patched = launch("1x3:1,4,1")
    case = patched.model.cases[-1]
    for _ in range(2):
        reply = pairs.disaggregate(stock_producer.wait(), patched.wait(), case.prompt)
        assert pairs.is_right(reply, case)
    wait_until(
        lambda: patched.counter("nixl_failures", cause="no_proof") == 2, "a count"
    )
    assert not patched.tokens_received and patched.log.count("no valid proof") == 1
    pairs.assert_released(stock_producer)
    pairs.assert_pair_works(patched, stock_consumer.wait())
    for prefill, decode in [
        (stock_producer, stock_consumer),
        (patched, stock_consumer),
    ]:
        urls = "--prefill", prefill.url, "--decode", decode.url
        status, report = stagewise("verify", *urls)
        assert status == 0 and len(report["warnings"]) == 1 + (prefill is not patched)
        assert all("publishes no patch set" in each for each in report["warnings"])
    assert "stagewise patch set" not in stock_producer.log + stock_consumer.log


@pytest.mark.slow
def test_a_stock_producer_with_the_check_off(launch):
    producer = launch("1x2:4,2", role="kv_producer", tree=provision.stock_tree())
    consumer = launch("1x3:1,4,1", connector=UNPROVEN)
    pairs.assert_pair_works(producer.wait(), consumer.wait())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_producers_are_upgraded_first(launch, mode):
    """The model has a window, at whose edge the two releases prefill differently."""
    old = launch("1x2", "gemma2", mode=mode, tree=trees.released_tree())
    new = launch("1x2", "gemma2", mode=mode)
    pairs.assert_pair_works(new.wait(), old.wait())
    case = new.model.cases[-1]
    if mode == "push":
        params = pairs.prefill(new, [5, 6])
        old.complete([5, 6], params)
        with pairs.receiving(old, len(case.prompt) - 1):
            reply = pairs.at_once(new, old, pairs.address(params), case.prompt)
        assert pairs.is_right(reply, case)

    assert pairs.is_right(pairs.disaggregate(old, new, case.prompt), case)
    wait_until(lambda: new.counter("nixl_failures", cause="no_proof"), "the count")
    pairs.assert_released(old)


@pytest.mark.slow
def test_a_stock_push_producer(launch, stagewise):
    stock = {"role": "kv_producer", "tree": provision.stock_tree()}
    producer = launch("1x2", mode="push", **stock)
    whole, staged = (
        launch(layout, mode="push", connector=UNPROVEN) for layout in ("1x1", "1x2")
    )
    pairs.assert_pair_works(producer.wait(), whole.wait(), with_id=True)
    assert stagewise("verify", "--prefill", producer.url, "--decode", whole.url)[0] == 0

    case = producer.model.cases[-1]
    address = pairs.address(pairs.prefill(producer, [5, 6], with_id=True))
    assert pairs.is_right(pairs.at_once(producer, whole, address, case.prompt), case)
    assert "unless the router sets transfer_id" in whole.log
    with pytest.raises(requests.HTTPError, match="500"):
        pairs.disaggregate(producer, staged.wait(), case.prompt, with_id=True)
    assert "cannot push to a pipeline-parallel consumer" in staged.log


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_stock_peer_of_an_engine_with_its_own_groups(launch, mode):
    stock = launch("1x1", "gemma3", mode=mode, tree=provision.stock_tree())
    env = {"VLLM_PP_KV_CACHE_GROUPING": "1"}
    regrouped = launch("1x2:5,9", "gemma3", mode=mode, env=env, connector=UNPROVEN)
    for producer, consumer in itertools.permutations([stock.wait(), regrouped.wait()]):
        with pytest.raises(requests.HTTPError, match="500"):
            pairs.disaggregate(
                producer, consumer, producer.model.cases[0].prompt, with_id=True
            )
        assert "set VLLM_PP_KV_CACHE_GROUPING=0" in consumer.log
