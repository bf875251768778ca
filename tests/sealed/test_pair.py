"""A sealed series still moves KV between real engines with stages."""

import pytest

from tests.testbed import pairs, trees


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_two_stages_to_two_stages(launch, mode):
    roles = "kv_producer", "kv_consumer"
    starting = [launch("1x2", role=role, mode=mode) for role in roles]
    producer, consumer = (engine.wait() for engine in starting)
    assert f"stagewise patch set: {trees.series().digest}\n" in consumer.log
    pairs.assert_pair_works(producer, consumer)
