"""A cluster can be patched one engine at a time."""

from tests.testbed import pairs, provision


def test_stock_and_patched_engines_feed_each_other(launch):
    stock = {"tree": provision.stock_tree()}
    stock_producer = launch("1x2:4,2", role="kv_producer", **stock)
    stock_consumer = launch("1x1", role="kv_consumer", **stock)
    patched = launch("1x3:1,4,1")
    pairs.assert_pair_works(stock_producer.wait(), patched.wait())
    pairs.assert_pair_works(patched, stock_consumer.wait())
    assert "stagewise patch set" not in stock_producer.log + stock_consumer.log
