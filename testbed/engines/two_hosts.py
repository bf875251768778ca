"""An engine on a Ray cluster of two hosts."""

import contextlib
import json
import re

import pytest

from testbed.engines.hosts import Host
from testbed.engines.ray_cluster import ray_cluster, ray_node

RAY = ["--distributed-executor-backend=ray"]
REPORTING = "--worker-cls=stagewise_testbed.workers.StoreReportingWorker"
BACKEND = "AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND"
DEVICES = "AIBRIX_KV_CACHE_OL_INFINISTORE_VISIBLE_DEV_LIST"
ON_THE_DRIVER = {BACKEND: "infinistore", DEVICES: "mlx5_0"}


@pytest.fixture
def across(launch, tmp_path):
    """Starts an engine over two nodes. The second may have its `own` variables."""
    with contextlib.ExitStack() as stack:

        def across(layout, gpus=1, second_tree=None, env=None, own=None, **options):
            head, second = (stack.enter_context(Host(n)) for n in ("head", "second"))
            cluster = stack.enter_context(ray_cluster(gpus, tmp_path, host=head))
            second.hide(cluster["RAY_TMPDIR"])
            own = {DEVICES: "ibp1:1"} | (own or {})
            stack.enter_context(
                ray_node(cluster, gpus, tmp_path, second_tree, second, own)
            )
            options["args"] = [a.format(head=head.ip) for a in options.get("args", RAY)]
            env = cluster | {"RAY_DEDUP_LOGS": "0"} | (env or {})
            return stack.enter_context(launch(layout, host=head, env=env, **options))

        yield across


def assert_store_variables(engine):
    found = dict(re.findall(r"Testbed store on (\w+): (\{.*\})", engine.log))
    assert {host: json.loads(values) for host, values in found.items()} == {
        "head": ON_THE_DRIVER,
        "second": ON_THE_DRIVER | {DEVICES: "ibp1:1"},
    }, "the variables did not arrive"
