"""In a pool that has served many requests, a transfer still gets runs of blocks."""

import copy

import pytest

from benchmarks.traffic import Replay, trace
from testbed.sim.engine import SimEngine
from testbed.sim.model import BLOCK_SIZE, Model
from testbed.sim.pair import new_prompt
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
    SimpleCPUOffloadConnector,
)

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


@pytest.mark.parametrize("is_lazy", [False, True])
def test_beside_lazy_offload_the_eviction_order_is_kept(is_lazy):
    """That connector saves only the blocks at the head of the free queue."""
    extra = {"lazy_offload": is_lazy, "cpu_bytes_to_use": 1 << 20}
    with SimEngine(layout="1x1", **SIZES) as engine:
        manager, config = engine.scheduler.kv_cache_manager, copy.copy(engine.config)
        age(engine, "prefill")
        config.kv_transfer_config = KVTransferConfig(kv_connector_extra_config=extra)
        SimpleCPUOffloadConnector(
            config, KVConnectorRole.SCHEDULER, engine.scheduler.kv_cache_config
        ).bind_gpu_block_pool(manager.block_pool)
        queue = manager.block_pool.free_block_queue.get_all_free_blocks()
        head = [block.block_id for block in queue[:BLOCKS]]
        reply = engine.submit(
            new_prompt(BLOCKS * BLOCK_SIZE), {"do_remote_decode": True}
        )
        engine.step()
        (ids,) = manager.get_block_ids(reply.id)
        assert len(ids) >= 16 and (ids == head[: len(ids)]) == is_lazy
