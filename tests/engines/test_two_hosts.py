"""An engine on a Ray cluster of two hosts, and its peer on a third."""

import os
import re
import subprocess
import sys

import pytest
import requests

from testbed.engines.hosts import Host
from testbed.engines.ray_cluster import ray_cluster, ray_node
from testbed.engines.servers import StartError
from testbed.engines.two_hosts import (
    ON_THE_DRIVER,
    RAY,
    REPORTING,
    assert_store_variables,
)
from testbed.judges import pairs
from testbed.setup import provision, trees


@pytest.mark.parametrize("mode", ["pull", pytest.param("push", marks=pytest.mark.slow)])
def test_an_engine_that_spans_hosts_on_either_side(across, launch, mode):
    spanning = across("1x2", mode=mode, env=ON_THE_DRIVER, args=[*RAY, REPORTING])
    with Host("peer") as host:
        peer = launch("1x2:1,5", mode=mode, host=host)
        pairs.assert_pair_works(spanning.wait(), peer.wait())
        pairs.assert_pair_works(peer, spanning)
    assert_store_variables(spanning)


@pytest.mark.slow
def test_store_variables_reach_data_parallel_actors(across):
    args = ["-dp=2", "-dpl=1", "-dpb=ray", "-dpa={head}", "-asc=1", REPORTING]
    engine = across("1x1", role=None, env=ON_THE_DRIVER, args=args).wait()
    assert_store_variables(engine)


@pytest.mark.parametrize(
    "patches", ["none", pytest.param("fewer", marks=pytest.mark.slow)]
)
def test_a_node_with_another_patch_set(across, patches):
    if patches == "none":
        tree, digest = provision.stock_tree(), "no patches"
    else:
        tree = trees.patched_tree(without=["pp-decode-cadence"])
        digest = trees.series().without(["pp-decode-cadence"]).digest
    engine = across("1x2", second_tree=tree, role=None)
    with pytest.raises(StartError, match=rf"node second \([\d.]+\) has {digest}"):
        engine.wait()


@pytest.mark.parametrize(
    ("kind", "is_alike"),
    [
        pytest.param("stages", False, id="stages"),
        pytest.param("stages", True, id="stages-alike", marks=pytest.mark.slow),
        pytest.param("replicas", False, id="replicas", marks=pytest.mark.slow),
        pytest.param("replicas", True, id="replicas-alike", marks=pytest.mark.slow),
    ],
)
def test_a_node_with_another_patch_set_without_ray(launch, kind, is_alike):
    with Host("head") as head, Host("second") as second:
        if kind == "stages":
            layout, both = "1x2", ["--nnodes=2", f"--master-addr={head.ip}"]
            its_rank, name = "--node-rank=1", "node rank 1"
        else:
            layout, both = "1x1", ["-dp=2", "-dpl=1", f"-dpa={head.ip}"]
            its_rank, name = "-dpr=1", "data-parallel rank 1"
        engine = launch(layout, role=None, host=head, args=both)
        tree = None if is_alike else provision.stock_tree()
        args = [*both, its_rank, "--headless"]
        launch(layout, role=None, host=second, args=args, tree=tree)
        if is_alike:
            pairs.assert_answers(engine.wait().complete, engine.model.cases)
        else:
            with pytest.raises(StartError, match=f"{name} has no patches"):
                engine.wait()


@pytest.mark.slow
def test_a_node_that_an_elastic_engine_would_grow_onto(tmp_path):
    """Elastic engines need GPUs, so this calls their scale-up on a real cluster."""
    with (
        Host("head") as head,
        Host("second") as second,
        ray_cluster(1, tmp_path, host=head) as cluster,
    ):
        second.hide(cluster["RAY_TMPDIR"])
        with ray_node(cluster, 1, tmp_path, provision.stock_tree(), second):
            result = subprocess.run(
                [
                    *head.prefix,
                    sys.executable,
                    "-m",
                    "testbed.engines.scale_up",
                    second.ip,
                ],
                env=os.environ | head.env | cluster,
                capture_output=True,
                text=True,
            )
    assert re.search(r"node second \S+ has no patches", result.stderr), result.stderr
    assert result.stdout.split()[-1] == "REMOVED"


@pytest.mark.parametrize("mode", ["pull", pytest.param("push", marks=pytest.mark.slow)])
def test_a_side_channel_on_localhost(launch, mode):
    forgotten = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "localhost"}
    with Host("one") as one, Host("other") as other:
        engines = [
            launch("1x1", mode=mode, host=one, env=forgotten),
            launch("1x1", mode=mode, host=other),
        ]
        # In push mode the producer dials too.
        for producer, consumer in [engines, engines[::-1]][: 1 + (mode == "push")]:
            with pytest.raises(requests.HTTPError, match="500"):
                pairs.disaggregate(producer.wait(), consumer.wait(), [5] * 40)
            assert "set VLLM_NIXL_SIDE_CHANNEL_HOST on it" in consumer.log
            consumer.complete([5])
            assert consumer.metric("nixl_failures_total")
