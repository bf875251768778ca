# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Requires that all nodes of an engine run the same stagewise patch set."""

from collections.abc import Iterable
from typing import Any

from vllm.utils.patch_set import patch_set_digest


def check_patch_sets(placement_groups: Iterable[Any], runtime_env: Any) -> None:
    """Compare the other nodes of these placement groups with this one.

    Raises:
        RuntimeError: If one differs. The message names it.

    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Nested, so that Ray sends the code itself: the node may not have this module.
    def read_digest() -> str:
        import importlib.util
        import pathlib
        import runpy

        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            return "no vLLM"
        module = pathlib.Path(spec.origin).parent / "utils" / "patch_set.py"
        if not module.exists():
            return "no patches"
        return str(runpy.run_path(str(module))["patch_set_digest"]())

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
    task = ray.remote(num_cpus=0, runtime_env=runtime_env, max_calls=1)(read_digest)
    digests = {
        f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote()
        for node in ray.nodes()
        if node["NodeID"] in node_ids
    }
    own = patch_set_digest()
    others = [
        f"node {name} has {digest}"
        for name, digest in zip(digests, ray.get(list(digests.values())))
        if digest != own
    ]
    if others:
        raise RuntimeError(
            f"This node has stagewise patch set {own}, but {', '.join(others)}. Use "
            "one image on all nodes, or run the same `stagewise apply` on each."
        )
