"""Full engines whose ranks and blocks do not line up."""

import itertools
import re

import pytest

from testbed.judges import pairs

slow = pytest.mark.slow


def feed_each_other(engines):
    for producer, consumer in itertools.permutations(engines):
        pairs.assert_pair_works(producer.wait(), consumer.wait())


@slow
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_tp_2_to_tp_3_and_back(launch, mode):
    feed_each_other(
        [launch(each, "llama-6-heads", mode=mode) for each in ("2x1", "3x1")]
    )


@pytest.mark.parametrize("mode", [pytest.param("pull", marks=slow), "push"])
def test_a_hybrid_whose_block_size_follows_from_tp(launch, mode):
    engines = [launch(each, "granite-wide", mode=mode) for each in ("1x2", "2x1")]
    feed_each_other(engines)
    larger, smaller = (
        int(re.search(r"attention block size to (\d+) tokens", engine.log)[1])
        for engine in engines
    )
    assert larger % smaller, "the block sizes divide each other"
