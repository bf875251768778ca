"""A cluster can be patched one engine at a time."""

import itertools

import pytest
import requests

from testbed import pairs, provision


def test_stock_and_patched_engines_feed_each_other(launch, stagewise):
    stock = {"tree": provision.stock_tree()}
    stock_producer = launch("1x2:4,2", role="kv_producer", **stock)
    stock_consumer = launch("1x1", role="kv_consumer", **stock)
    patched = launch("1x3:1,4,1")
    pairs.assert_pair_works(stock_producer.wait(), patched.wait())
    pairs.assert_pair_works(patched, stock_consumer.wait())
    assert patched.log.count("Loading KV with no proof") == 1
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
def test_a_stock_push_producer(launch, stagewise):
    stock = {"role": "kv_producer", "tree": provision.stock_tree()}
    producer = launch("1x2", mode="push", **stock)
    whole, staged = (launch(layout, mode="push") for layout in ("1x1", "1x2"))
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
    regrouped = launch(
        "1x2:5,9", "gemma3", mode=mode, env={"VLLM_PP_KV_CACHE_GROUPING": "1"}
    )
    for producer, consumer in itertools.permutations([stock.wait(), regrouped.wait()]):
        with pytest.raises(requests.HTTPError, match="500"):
            pairs.disaggregate(
                producer, consumer, producer.model.cases[0].prompt, with_id=True
            )
        assert "set VLLM_PP_KV_CACHE_GROUPING=0" in consumer.log
