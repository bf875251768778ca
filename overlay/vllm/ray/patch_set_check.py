# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Requires that all nodes of an engine run the same stagewise patch set."""

from collections.abc import Iterable
from typing import Any

from vllm.utils.same_patch_set import make_digest_reader, require_same_patch_set


def check_patch_sets(placement_groups: Iterable[Any], runtime_env: Any) -> None:
    """Compare the other nodes of these placement groups with this one.

    Raises:
        RuntimeError: If one differs. The message names it.

    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    groups = list(placement_groups)
    for group in groups:
        # Not `ready()`, whose task needs a free share of a bundle.
        while not group.wait(60):
            pass
    node_ids = {
        node_id
        for group in groups
        for node_id in ray.util.placement_group_table(group)[
            "bundles_to_node_id"
        ].values()
    } - {ray.get_runtime_context().get_node_id()}
    remote = ray.remote(num_cpus=0, runtime_env=runtime_env, max_calls=1)
    task = remote(make_digest_reader())
    digests = {
        f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote()
        for node in ray.nodes()
        if node["NodeID"] in node_ids
    }
    names = (f"node {name}" for name in digests)
    require_same_patch_set(dict(zip(names, ray.get(list(digests.values())))))
