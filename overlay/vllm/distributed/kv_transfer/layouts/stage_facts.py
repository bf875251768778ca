# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the pipeline stages of one engine must tell NIXL peers alike.

A peer describes an engine by one backend and one kernel block size. Each worker
derives them from its own layers, which differ from stage to stage in a hybrid.
"""

import contextlib
from collections.abc import Generator
from contextvars import ContextVar
from typing import NamedTuple

from vllm.distributed.parallel_state import get_pp_group


class StageFacts(NamedTuple):
    """A field is None if the stage holds none of the layers that decide it."""

    backend_name: str | None
    compat_backend_name: str | None
    kernel_block_size: int | None


_exchange_due = ContextVar("exchange_due", default=False)


def _exchange(mine: StageFacts | None) -> list[StageFacts | None]:
    _exchange_due.set(False)
    group = get_pp_group()
    return [group.broadcast_object(mine, src=rank) for rank in range(group.world_size)]


@contextlib.contextmanager
def exchanging_stage_facts(num_stages: int) -> Generator[None, None, None]:
    """Around a worker's construction: if it fails before `agree_on_stage_facts`,
    tell the other stages, which would wait there for ever."""
    _exchange_due.set(num_stages > 1)
    try:
        yield
    except Exception:
        if _exchange_due.get():
            _exchange(None)
        raise


def agree_on_stage_facts(mine: StageFacts) -> StageFacts:
    """Return the facts that a PP=1 engine would have. Every stage must call this."""
    if not _exchange_due.get():
        # A worker that was built by itself has no stage to ask.
        return mine
    replies = _exchange(mine)
    if None in replies:
        raise RuntimeError(
            f"NIXL failed to start on pipeline stage {replies.index(None)}; see that "
            "worker's log."
        )
    stages = [stage for stage in replies if stage is not None]
    sizes = {stage.kernel_block_size for stage in stages if stage.kernel_block_size}
    if len(sizes) > 1:
        raise NotImplementedError(
            f"NIXL needs one kernel block size, but the pipeline stages use "
            f"{sorted(sizes)}. Set --block-size {min(sizes)}, or use one attention "
            "backend for all layers."
        )
    # Each fact as the first stage with an opinion has it.
    facts = (next(filter(None, opinions), None) for opinions in zip(*stages))
    return StageFacts(*facts)
