# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Pairs the blocks of two engines that page a layer's tokens differently.

Both sides' pages are cut into units, the most tokens that divide them both. Blocks
of 48 and of 32 tokens have units of 16:

    sender    | 0   1   2 | 3   4   5 |
    receiver  | 0   1 | 2   3 | 4   5 |

A unit moves as a page does between equal blocks. Its id is `j * num_pages + p` for
the `j`-th unit of page `p`, so that each `j` is one strided descriptor. Where units
adjoin in memory it is `p * pitch + j` instead, as NIXL joins only consecutive ids.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Listing(enum.Enum):
    """What a KV cache group's list of blocks holds."""

    # Consecutive tokens, up to the last one.
    TOKENS = enum.auto()
    # Anything, as long as both sides list it alike. The lists pair from their ends.
    BLOCKS = enum.auto()
    # One block, in which a token's row is its position modulo the block size.
    RING = enum.auto()


class Paging(NamedTuple):
    """Where one engine keeps a layer's tokens.

    Attributes:
        block_size: The tokens that a block holds on one rank.
        page_size: The tokens of a page, which is a kernel's part of a block.
        num_pages: How many pages the layer has.
        dcp_size: How many ranks share out the tokens.
        interleave: How many tokens each of them takes in its turn.
        pitch: If a page's units adjoin, how many fit between two pages' starts.

    """

    block_size: int
    page_size: int
    num_pages: int
    dcp_size: int = 1
    interleave: int = 1
    pitch: int = 0

    @property
    def span(self) -> int:
        """The tokens that one block id stands for, on all ranks."""
        return self.block_size * self.dcp_size

    def first_listed(self, block_ids: Sequence[int], num_tokens: int) -> int:
        """The first token of a list that ends with the block of the last token."""
        return (-(-num_tokens // self.span) - len(block_ids)) * self.span

    def holds(self, tokens: np.ndarray, rank: int) -> np.ndarray:
        return tokens // self.interleave % self.dcp_size == rank % self.dcp_size

    def count_held(self, num_tokens: int, rank: int) -> int:
        """How many of the first tokens a rank holds."""
        turns, rest = divmod(num_tokens, self.interleave * self.dcp_size)
        rest -= rank % self.dcp_size * self.interleave
        return turns * self.interleave + min(max(rest, 0), self.interleave)

    def unit_ids(
        self, tokens: np.ndarray, block_ids: Sequence[int], unit: int
    ) -> np.ndarray:
        """The units that start at `tokens`, which count from the list's first block.

        Raises:
            ValueError: If a token is not in the list, or a block not in the pool.

        """
        blocks = np.asarray(block_ids, dtype=np.int64)
        pages_per_block = self.block_size // self.page_size
        if not len(tokens):
            return tokens
        if tokens.min() < 0 or tokens.max() >= len(blocks) * self.span:
            raise ValueError(f"{len(blocks)} blocks do not hold the tokens to move.")
        if blocks.min() < 0 or blocks.max() >= self.num_pages // pages_per_block:
            raise ValueError("A block id is outside its pool.")
        turns, within = np.divmod(tokens, self.interleave)
        held = turns // self.dcp_size * self.interleave + within
        index, offset = np.divmod(held, self.block_size)
        page, offset = np.divmod(offset, self.page_size)
        page += blocks[index] * pages_per_block
        unit_step, page_step = (1, self.pitch) if self.pitch else (self.num_pages, 1)
        ids: np.ndarray = offset // unit * unit_step + page * page_step
        return ids


class Blocks(NamedTuple):
    """One rank's blocks of a request, and how many tokens its engine has there."""

    ids: Sequence[int]
    num_tokens: int
    rank: int = 0


class BlockCut(NamedTuple):
    """How the blocks of some layers pair. Layers that page alike share one.

    Attributes:
        group: Their KV cache group here.
        remote_group: Their KV cache group on the peer.
        unit: The tokens of a unit.
        window: If they attend to a sliding window, its size.
        reach: How many earlier tokens that window keeps.
        chunk: If they attend within chunks, the size of one.
        is_whole: Whether the blocks are alike, and each that is listed is filled.

    """

    group: int
    remote_group: int
    listing: Listing
    unit: int
    local: Paging
    remote: Paging
    window: int = 0
    reach: int = 0
    chunk: int = 0
    is_whole: bool = False

    def pair(
        self, local: Blocks, remote: Blocks, receiving: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the local and the remote units to move between two ranks.

        Raises:
            ValueError: If the sender does not list what the receiver needs.

        """
        if not receiving:
            mirror = self._replace(local=self.remote, remote=self.local)
            theirs, ours = mirror.pair(remote, local, receiving=True)
            return ours, theirs
        ahead = remote.num_tokens - local.num_tokens
        ends = {-(-side.num_tokens // self.local.span) for side in (local, remote)}
        may_lead = self.listing is Listing.TOKENS or (self.is_whole and len(ends) == 1)
        if ahead < 0 or (ahead and not may_lead):
            raise ValueError(
                f"The consumer expects {local.num_tokens} tokens, not the producer's "
                f"{remote.num_tokens}. Send both the same prompt."
            )
        if not len(local.ids):
            here = there = np.empty(0, dtype=np.int64)
        elif self.listing is Listing.RING:
            count = min(self.local.block_size, self.remote.block_size)
            tokens = np.arange(max(local.num_tokens - count, 0), local.num_tokens)
            here, there = tokens % self.local.span, tokens % self.remote.span
        elif self.listing is Listing.BLOCKS:
            here = np.arange(0, len(local.ids) * self.local.span, self.unit)
            there = here + (len(remote.ids) - len(local.ids)) * self.local.span
        else:
            start = self.local.first_listed(local.ids, local.num_tokens)
            remote_start = self.remote.first_listed(remote.ids, remote.num_tokens)
            if min(start, remote_start) < 0:
                raise ValueError("A list has more blocks than its tokens fill.")
            tokens = np.arange(*self.received(local), self.unit)
            tokens = tokens[
                self.local.holds(tokens, local.rank)
                & self.remote.holds(tokens, remote.rank)
            ]
            here, there = tokens - start, tokens - remote_start
        return (
            self.local.unit_ids(here, local.ids, self.unit),
            self.remote.unit_ids(there, remote.ids, self.unit),
        )

    def received(self, local: Blocks) -> tuple[int, int]:
        """The first token that a receiver gets, and the end of its last unit.

        It follows from the receiver's own list, because in a push that is all it sees.
        """
        count, size = local.num_tokens, self.remote.span
        kept = 0
        if self.window:
            # The sender may have one more token, and lists only a window's blocks.
            clipped = count // size - -(-self.window // size)
            kept = max((count - self.reach) // size, clipped) * size
        elif self.chunk:
            kept = count // self.chunk * self.chunk // size * size
        start = max(self.local.first_listed(local.ids, count), kept)
        step = size if self.is_whole else self.unit
        return start, -(-count // step) * step

    def filled_rows(self, local: Blocks) -> tuple[int, int]:
        """The same, as offsets in the tokens that a rank's listed blocks hold."""
        first = self.local.first_listed(local.ids, local.num_tokens)
        start, stop = (
            self.local.count_held(token - first, local.rank)
            for token in self.received(local)
        )
        return start, stop
