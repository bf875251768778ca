"""In a pool that has served many requests, a transfer still gets runs of blocks."""

import pytest

from benchmarks.traffic import Replay, trace
from testbed.sim.model import BLOCK_SIZE, Model
from testbed.sim.pair import new_prompt

LAYERS, BLOCKS = 2, 128
SIZES = {
    "model": Model("F" * LAYERS),
    "blocks": 4096,
    "max_model_len": 8224,
    "max_num_batched_tokens": 2048,
    "hf_overrides": {"max_position_embeddings": 8224},
}


def age(engine, role):
    """Returns the prefix cache's hit rate."""
    return Replay(engine.scheduler.kv_cache_manager, BLOCK_SIZE, role).run(trace(1500))


def descriptors_per_layer(engines):
    engines.assert_serves(new_prompt(BLOCKS * BLOCK_SIZE))
    stats = engines.producer.stats + engines.consumer.stats
    return stats["num_descriptors"] / LAYERS


def aged_pair(pair, layout, **options):
    engines = pair(layout, layout, **SIZES, **options)
    rates = age(engines.producer, "prefill"), age(engines.consumer, "decode")
    return engines, rates


def test_an_aged_pool_takes_few_descriptors(pair):
    strict, strict_rates = aged_pair(pair, "1x1", extra={"block_runs": False})
    ours, our_rates = aged_pair(pair, "1x1")
    assert descriptors_per_layer(strict) > 0.9 * BLOCKS
    assert 0 < descriptors_per_layer(ours) <= BLOCKS / 5, "the blocks are scattered"
    assert our_rates == pytest.approx(strict_rates, abs=0.01)


@pytest.mark.matrix
def test_so_does_a_push_between_stages(pair):
    engines, _ = aged_pair(pair, "1x2", mode="push")
    assert 0 < descriptors_per_layer(engines) <= BLOCKS / 5
