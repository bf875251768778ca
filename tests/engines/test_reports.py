"""The commands of the public bug reports."""

import re

import numpy
import pytest

from testbed import models
from testbed.engines.ray_cluster import ray_cluster
from testbed.engines.servers import StartError
from testbed.judges import pairs
from testbed.setup import provision

RAY = ["--distributed-executor-backend", "ray"]


def test_pp_on_both_sides_under_ray(launch, tmp_path):
    """vllm#22430: TP2 x PP2 twice on one host, side-channel ports 10 apart."""
    with ray_cluster(8, tmp_path) as cluster:
        producer, consumer = (
            launch("2x2", args=RAY, env=cluster | {"VLLM_NIXL_SIDE_CHANNEL_PORT": port})
            for port in ("5559", "5569")
        )
        pairs.assert_pair_works(producer.wait(), consumer.wait())
        assert "RayWorkerProc" in consumer.log


@pytest.mark.slow
def test_stock_refuses_pp_on_both_sides_under_ray(launch, tmp_path):
    stock = provision.stock_tree()
    with (
        ray_cluster(4, tmp_path, stock) as cluster,
        pytest.raises(StartError, match="pipeline_parallel_size > 1 only for kv_prod"),
    ):
        launch("2x2", args=RAY, env=cluster, tree=stock).wait()


def test_ranks_with_unequal_memory_and_a_larger_prefill_pool(launch):
    """vllm#19338."""

    def engine(layout, role, memory):
        worker = "stagewise_testbed.workers.UnequalMemoryWorker"
        args = [f"--worker-cls={worker}", f"--kv-cache-memory-bytes={memory}"]
        return launch(layout, role=role, args=args)

    producer = engine("2x1", "kv_producer", "32M")
    consumer = engine("2x2", "kv_consumer", "8M")
    for each in (producer.wait(), consumer.wait()):
        found = re.findall(r"Testbed memory: (\d+)", each.log)
        assert len(set(found)) == each.layout.tp * each.layout.pp
    assert producer.num_blocks > 1.5 * consumer.num_blocks
    pairs.assert_pair_works(producer, consumer)

    # Hold enough prompts for the producer to offer blocks that the consumer's own
    # pool has no id for.
    case = producer.model.cases[-1]
    *earlier, params = (pairs.prefill(producer, case.prompt) for _ in range(4))
    for each in earlier:
        assert pairs.is_right(consumer.complete(case.prompt, each), case)
    (block_ids,) = params["remote_block_ids"]
    assert max(block_ids) >= consumer.num_blocks

    # The producer's proof is for other blocks than these, so none of them is read.
    outside = params | {"remote_block_ids": [[*block_ids[1:], producer.num_blocks]]}
    outside.pop("remote_checksum")
    before = consumer.tokens_received
    assert pairs.is_right(consumer.complete(case.prompt, outside), case)
    assert consumer.tokens_received == before
    with pairs.receiving(consumer, len(case.prompt) - 1):
        reply = pairs.disaggregate(producer, consumer, case.prompt)
    assert pairs.is_right(reply, case)
    pairs.assert_released(producer)


@pytest.mark.slow
def test_a_pooling_model_whose_stages_hold_unequal_kinds(launch, tmp_path):
    """vllm#23883: Gemma 2's 42 layers split 11 + 10 and 10 + 11."""
    args = models.pooling_args(tmp_path)
    engines = [
        launch(each, "gemma2-42", role=None, args=args) for each in ("1x1", "1x2")
    ]
    prompts = [case.prompt for case in engines[0].model.cases]
    whole, staged = (numpy.array(each.wait().embed(prompts)) for each in engines)
    numpy.testing.assert_allclose(staged, whole, atol=1e-5)
    assert not numpy.allclose(whole[0], whole[1], atol=1e-2)
