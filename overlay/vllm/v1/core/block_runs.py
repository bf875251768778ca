# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses free blocks with consecutive ids, for KV that will be transferred.

A transfer merges blocks whose ids ascend by one on both sides into one descriptor.
In strict eviction order a pool soon has no such blocks left. Choosing among a few
more than are needed lets the short runs wait for their neighbours, or for a request
that needs only a block or two.
"""

from collections.abc import Mapping, Sequence
from typing import Any

# Smaller allocations take the head of the queue, which uses up the short runs.
MIN_BLOCKS = 16

# Each further candidate is a cached block that may be evicted before its turn.
_MAX_EXTRA_CANDIDATES = 512
_POOL_BLOCKS_PER_EXTRA_CANDIDATE = 40


def will_be_transferred(params: Mapping[str, Any] | None) -> bool:
    """Whether a request with these `kv_transfer_params` sends or receives KV."""
    return isinstance(params, Mapping) and bool(
        params.get("do_remote_decode") or params.get("do_remote_prefill")
    )


def num_candidates(num_blocks: int, pool_size: int) -> int:
    """How far into the free queue to look for `num_blocks`."""
    extra = pool_size // _POOL_BLOCKS_PER_EXTRA_CANDIDATE
    return num_blocks + min(extra, _MAX_EXTRA_CANDIDATES)


def choose_runs(candidates: Sequence[int], num_blocks: int) -> list[int]:
    """`num_blocks` of the candidate ids, ascending, in few runs.

    It takes the longest runs that fit whole, and cuts only the shortest that is
    left. Of equal runs it prefers the one that starts earlier in `candidates`.
    """
    free = set(candidates)
    runs = []
    for start in candidates:
        if start - 1 not in free:
            end = start + 1
            while end in free:
                end += 1
            runs.append(range(start, end))

    chosen: list[int] = []
    too_long = []
    for run in sorted(runs, key=len, reverse=True):
        if len(chosen) + len(run) <= num_blocks:
            chosen += run
        else:
            too_long.append(run)
    if len(chosen) < num_blocks:
        chosen += min(too_long, key=len)[: num_blocks - len(chosen)]
    return sorted(chosen)
