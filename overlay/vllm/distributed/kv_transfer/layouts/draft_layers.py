# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a producer with a draft model serve a consumer that has none."""

from collections.abc import Sequence, Set
from typing import NamedTuple


class Layers(NamedTuple):
    """An engine's KV layers by stage, and whether it has a speculative config."""

    stages: Sequence[Set[str]]
    speculates: bool


def draft_to_leave_out(consumer: Layers, producer: Layers) -> set[str]:
    """The layers of a draft that only the producer has.

    Raises:
        ValueError: If either has a draft, and they differ by anything else.

    """
    if not (consumer.speculates or producer.speculates):
        return set()
    needed, offered = (set[str]().union(*side.stages) for side in (consumer, producer))
    if lacking := needed - offered:
        raise ValueError(
            f"The producer lacks {min(lacking)}, so nothing would fill it. Serve the "
            "same model on both sides, and give the producer the consumer's "
            "--speculative-config."
        )
    if (extra := offered - needed) and consumer.speculates:
        raise ValueError(
            f"The consumer lacks {min(extra)}. Serve the same model on both sides, "
            "with the same draft model or with none on the consumer."
        )
    if any(stage and stage <= extra for stage in producer.stages):
        # No consumer would meet that stage, and tell it to free a request.
        raise ValueError(
            f"A stage of the producer holds no KV but that of {min(extra)}'s draft. "
            "Give it another layer with VLLM_PP_LAYER_PARTITION, or give the "
            "consumer the same --speculative-config."
        )
    return extra
