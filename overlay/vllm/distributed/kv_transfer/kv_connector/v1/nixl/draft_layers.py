# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a producer with a draft model serve a consumer that has none."""

from collections.abc import Collection, Iterable, Sequence, Set
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlAgentMetadata

if TYPE_CHECKING:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import (
        NixlBaseConnectorWorker,
    )


def leave_out_draft(
    worker: "NixlBaseConnectorWorker",
    remotes: Collection[NixlAgentMetadata],
    receiving: bool,
) -> None:
    """Check that the receiver's layers can all be filled. If this worker receives,
    remove the draft's layers from `remotes`.

    Raises:
        ValueError: If either has a draft, and they differ by anything but that
            of the sender.

    """
    remote = next(iter(remotes))
    speculates = worker.vllm_config.speculative_config is not None
    sides: list[tuple[Sequence[Set[str]], bool]] = [
        (worker._local_stage_layers(), speculates),
        ([each.layers for each in remotes], bool(remote.speculates)),
    ]
    (wanted, wants_draft), (offered, has_draft) = sides if receiving else sides[::-1]
    if not (wants_draft or has_draft):
        return
    needed = _union(wanted)
    if lacking := needed - _union(offered):
        raise ValueError(
            f"The producer lacks {min(lacking)}, so nothing would fill it. Serve the "
            "same model on both sides, and give the producer the consumer's "
            "--speculative-config."
        )
    if not (extra := _union(offered) - needed):
        return
    if wants_draft:
        raise ValueError(
            f"The consumer lacks {min(extra)}. Serve the same model on both sides, "
            "with the same draft model or with none on the consumer."
        )
    if any(stage and stage <= extra for stage in offered):
        # No consumer would meet that stage, and tell it to free a request.
        raise ValueError(
            f"A stage of the producer holds no KV but that of {min(extra)}'s draft. "
            "Give it another layer with VLLM_PP_LAYER_PARTITION, or give the "
            "consumer the same --speculative-config."
        )
    for each in remotes if receiving else ():
        each.region_members = [
            [name for name in names if name in needed] for names in each.region_members
        ]


def _union(stages: Iterable[Set[str]]) -> set[str]:
    return set().union(*stages)
