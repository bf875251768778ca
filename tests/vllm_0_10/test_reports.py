"""The public bug reports: how each fails on stock, and works when patched."""

import re
import subprocess
import sys

import numpy
import pytest

from testbed import models
from testbed.engines.ray_cluster import ray_cluster
from testbed.engines.servers import StartError
from testbed.judges import pairs
from testbed.setup import provision, sandbox
from testbed.v0_10.pairs import assert_pair_works, error_of

slow = pytest.mark.slow
RAY = ["--distributed-executor-backend", "ray"]
UNEQUAL = "--worker-cls=stagewise_testbed.workers.UnequalMemoryWorker"


@slow
def test_a_on_stock(launch, tmp_path):
    stock = provision.stock_tree()
    with (
        ray_cluster(4, tmp_path, stock) as cluster,
        pytest.raises(StartError, match="NIXL_ERR_BACKEND"),
    ):
        engine = launch("2x2", args=RAY, env=cluster, tree=stock)
        engine.wait()
    assert "in register_memory" in engine.log


@slow
@pytest.mark.parametrize("layouts", ["2x2-2x2", "1x3:1,4,1-2x2"])
def test_a_under_ray(launch, tmp_path, layouts):
    """vllm#22430: two engines on one host, with side-channel ports 10 apart."""
    with ray_cluster(8, tmp_path) as cluster:
        producer, consumer = (
            launch(
                layout, args=RAY, env=cluster | {"VLLM_NIXL_SIDE_CHANNEL_PORT": port}
            )
            for layout, port in zip(layouts.split("-"), ("5559", "5569"))
        )
        assert_pair_works(producer.wait(), consumer.wait())
        assert "RayWorkerWrapper" in consumer.log


@pytest.fixture(scope="module")
def pooling(tmp_path_factory):
    return {
        "kind": "gemma2-42",
        "role": None,
        "args": models.pooling_args(tmp_path_factory.mktemp("tokenizer")),
    }


@slow
def test_b_on_stock(launch, pooling):
    engine = launch("1x2", tree=provision.stock_tree(), **pooling)
    with pytest.raises(StartError):
        engine.wait()
    assert re.search(r"in unify_kv_cache_configs\n.*assert group_rank_0", engine.log)


@pytest.fixture(scope="module")
def embeddings(launch_shared, pooling):
    """The prompts, and what stock makes of them without PP."""
    with launch_shared("1x1", tree=provision.stock_tree(), **pooling) as engine:
        prompts = [case.prompt for case in engine.model.cases]
        return prompts, [engine.wait().embed([prompt])[0] for prompt in prompts]


@slow
@pytest.mark.parametrize("layout", ["1x2", "1x3", "1x4", "1x8", "1x3:1,30,11"])
def test_b(launch, pooling, layout, request):
    """vllm#23883: Gemma 2's 42 layers split 11 + 10 and 10 + 11."""
    engine = launch(layout, **pooling)
    prompts, whole = request.getfixturevalue("embeddings")
    alone = [engine.wait().embed([prompt])[0] for prompt in prompts]
    numpy.testing.assert_allclose(alone, whole, atol=1e-5)
    # Rounding depends on how they are batched, and 42 layers magnify it.
    numpy.testing.assert_allclose(engine.embed(prompts), whole, atol=1e-3)
    assert not numpy.allclose(whole[0], whole[1], atol=1e-2)


@slow
def test_b_as_a_generator(launch):
    """With six layers, as rounding in 42 exceeds the bound on logprobs."""
    args = ["--enable-prefix-caching"]
    engine = launch("1x4:1,3,1,1", "gemma2", role=None, args=args).wait()
    pairs.assert_answers(engine.complete, engine.model.cases)


def tensor_blocks(engine):
    return set(map(int, re.findall(r"Testbed tensor blocks: (\d+)", engine.log)))


@slow
def test_c_on_stock(launch):
    engine = launch("2x1", args=[UNEQUAL], tree=provision.stock_tree()).wait()
    assert max(tensor_blocks(engine)) > engine.num_blocks


@slow
def test_c(launch):
    """vllm#19338: ranks with unequal memory, and a prefill pool above the decoder's."""
    producer, consumer = (
        launch(layout, role=role, args=[UNEQUAL, f"--kv-cache-memory-bytes={memory}"])
        for layout, role, memory in [
            ("2x1", "kv_producer", "32M"),
            ("2x2", "kv_consumer", "8M"),
        ]
    )
    for each in (producer.wait(), consumer.wait()):
        assert tensor_blocks(each) == {each.num_blocks}
    assert producer.num_blocks > 1.5 * consumer.num_blocks

    prompt = producer.model.cases[-1].prompt
    params = pairs.prefill(producer, prompt, "c")
    ids = [*params["remote_block_ids"][1:], producer.num_blocks]
    error = error_of(consumer.complete, prompt, params | {"remote_block_ids": ids})
    assert f"outside its pool of {producer.num_blocks} blocks" in error
    assert pairs.is_right(
        consumer.complete(prompt, params, request_id="c"), producer.model.cases[-1]
    )
    assert_pair_works(producer, consumer)


@slow
def test_d_on_stock(tmp_path):
    """aibrix#1493. tests/any_release has the same cluster on the patched tree."""
    script = f"""
from pathlib import Path
from testbed.p2p import Cluster
cluster = Cluster(Path({str(tmp_path)!r}), [range(8)] * 2, 2, [], "works", lost_node=1)
print("Outcomes:", *cluster.start(), sep="\\n")
"""
    env = sandbox.environment(provision.stock_tree())
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    groups = output.partition("Outcomes:\n")[2].splitlines()
    assert len(groups) == 4 and "on" not in groups
    assert re.search(
        r"gpu_p2p_access_check .*barrier: .*Connection (closed|reset) by peer", output
    )
