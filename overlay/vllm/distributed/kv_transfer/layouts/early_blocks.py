# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Pairs the blocks that a prefill has completed, before it has the others.

Lists of blocks pair from their ends, so the producer's is padded to its final length:

    producer   | 7 | 3 | 9 | . | . |     three blocks are complete
    consumer       | 5 | 6 | 2 | 8 |     it had the first one cached

Here the pairs are (3, 5) and (9, 6). They are the first of those in the last write.
"""

from collections.abc import Sequence

import numpy as np

from vllm.distributed.kv_transfer.layouts.block_cuts import BlockCut, Blocks, Listing

# The ids on the producer and on the consumer.
Pairs = tuple[np.ndarray, np.ndarray]
NO_PAIRS: Pairs = np.empty(0, np.int64), np.empty(0, np.int64)


def pair_whole(
    ours: Sequence[int], theirs: Sequence[int], num_blocks: int, split: int
) -> Pairs:
    """For equal blocks, each of which is `split` of a kernel's.

    Raises:
        ValueError: If the consumer lists more than the prompt's `num_blocks`.

    """
    if (skipped := num_blocks - len(theirs)) < 0:
        raise ValueError("The consumer lists more blocks than its tokens fill.")
    ours = ours[skipped:num_blocks]
    local, remote = (
        (np.asarray(ids, np.int64)[:, None] * split + np.arange(split)).ravel()
        for ids in (ours, theirs[: len(ours)])
    )
    return local, remote


def pair_cut(cut: BlockCut, ours: Sequence[int], theirs: Blocks) -> Pairs:
    """For blocks that are cut into units."""
    if not ours or cut.listing is not Listing.TOKENS:
        return NO_PAIRS
    num_blocks = -(-theirs.num_tokens // cut.local.block_size)
    padded = [*ours, *[0] * num_blocks][:num_blocks]
    local, remote = cut.pair(Blocks(padded, theirs.num_tokens), theirs, receiving=False)
    first = cut.remote.first_listed(theirs.ids, theirs.num_tokens)
    count = max(len(ours) * cut.local.block_size - first, 0) // cut.unit
    return local[:count], remote[:count]


def beyond(sent: Pairs, local: Sequence[int], remote: Sequence[int]) -> Pairs:
    """The pairs after those that were `sent`. All, unless they start with those."""
    pairs, count = (np.asarray(local), np.asarray(remote)), len(sent[0])
    if not all(np.array_equal(new[:count], old) for new, old in zip(pairs, sent)):
        count = 0
    return pairs[0][count:], pairs[1][count:]
