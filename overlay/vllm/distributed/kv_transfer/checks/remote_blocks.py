# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks the block ids that a request names in another engine's KV cache.

They pass through a proxy and then index raw memory. An id past the end of one
layer's blocks is a valid address in the next layer's, so no transfer error
would reveal it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def find_block_error(
    block_ids: object, pool_sizes: Mapping[int, int], needed: Sequence[int]
) -> str | None:
    """Return why the blocks cannot be read, or None if they can.

    Args:
        block_ids: What the request gives as its remote block ids per cache group.
        pool_sizes: How many blocks the peer has, for each group to be read.
        needed: How many blocks the reader needs at least, for every group.

    """
    if not isinstance(block_ids, (list, tuple)) or not all(
        isinstance(ids, (list, tuple)) for ids in block_ids
    ):
        return "they are not one list per KV cache group"
    if needed and len(block_ids) != len(needed):
        return f"they list {len(block_ids)} KV cache groups, not {len(needed)}"
    for group, pool_size in pool_sizes.items():
        if group >= len(block_ids):
            return f"they lack KV cache group {group}"
        pool = range(pool_size)
        for block_id in block_ids[group]:
            # Protobuf transports turn every number into a float.
            if type(block_id) not in (int, float) or block_id % 1:
                return f"{block_id!r} is not a block id"
            if int(block_id) not in pool:
                return f"block {block_id} is outside its pool of {pool_size} blocks"
    for group, (ids, count) in enumerate(zip(block_ids, needed)):
        if len(ids) < count:
            return f"group {group} lists {len(ids)} blocks but {count} are needed"
    return None
