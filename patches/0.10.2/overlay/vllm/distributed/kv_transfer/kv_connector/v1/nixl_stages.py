# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which layers a NIXL decode stage reads from which prefill stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.stage_overlap import (
    check_same_layers,
    overlapping_stages,
)


@dataclass(frozen=True)
class StageRead:
    """What one decode worker reads from one prefill stage.

    Attributes:
        pp_rank: The prefill stage.
        layers: The layers that both hold, by their position on the decode stage.
        addresses: The prefill worker's regions for those layers, in that order.
        num_readers: How many decode stages read from this prefill stage.

    """

    pp_rank: int
    layers: Sequence[int]
    addresses: Sequence[int]
    num_readers: int = 1


def plan_reads(
    local: Sequence[Any], pp_rank: int, remote: Sequence[Any]
) -> list[StageRead]:
    """Pair one decode stage with the prefill stages that hold its layers.

    The checks cover both engines whole, so all decode stages reach one verdict.

    Args:
        local: The `NixlAgentMetadata` of each decode stage.
        pp_rank: The stage to plan for.
        remote: The same for each prefill stage.

    Raises:
        ValueError: If the engines do not fit.

    """
    own = local[pp_rank]
    if remote[0].layer_names is None:
        return [_pair_by_position(local, remote[0])]
    local_stages = [set(stage.layer_names) for stage in local]
    remote_stages = [set(stage.layer_names) for stage in remote]
    check_same_layers(local_stages, remote_stages)
    if len(counts := {s.num_blocks for s in remote if s.layer_names}) > 1:
        raise ValueError(
            f"The prefill engine's stages disagree about their number of blocks: "
            f"{sorted(counts)}. Run the same vLLM on all its nodes."
        )

    reads = []
    for rank in overlapping_stages(local_stages[pp_rank], remote_stages):
        names, addresses = remote[rank].layer_names, remote[rank].kv_caches_base_addr
        step = len(addresses) // len(names)
        regions = {n: addresses[i * step : (i + 1) * step] for i, n in enumerate(names)}
        layers = [i for i, name in enumerate(own.layer_names) if name in regions]
        shared = [address for i in layers for address in regions[own.layer_names[i]]]
        readers = overlapping_stages(remote_stages[rank], local_stages)
        reads.append(StageRead(rank, layers, shared, len(readers)))
    return reads


def _pair_by_position(local: Sequence[Any], remote: Any) -> StageRead:
    """An older peer names no layers. Its order is ours only if both have them all."""
    addresses = remote.kv_caches_base_addr
    if len(local) > 1 or len(addresses) != len(local[0].kv_caches_base_addr):
        raise ValueError(
            "The prefill engine does not name its layers, so both engines need the "
            "same model and no pipeline parallelism. Patch the prefill engine too."
        )
    return StageRead(0, range(len(local[0].layer_names)), addresses)
