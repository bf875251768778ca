# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses how many KV cache groups each kind of layer gets under PP.

All groups draw blocks from one pool, and a block is as large as a stage's fullest
group. So more groups make blocks smaller on a stage that holds many layers of one
kind, but each request needs blocks in every group.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

# Each group costs scheduler time on every step.
MAX_GROUPS = 16
# Fewer groups are worth this share of the capacity.
TOLERANCE = Fraction(2, 100)


@dataclass(frozen=True)
class LayerKind:
    """Layers that can share a block table.

    Attributes:
        layers_per_stage: How many of them each stage holds.
        decode_blocks: The blocks per group that a request holds while decoding.
        peak_blocks: The blocks per group that admission reserves for a request.

    """

    layers_per_stage: Sequence[int]
    decode_blocks: int
    peak_blocks: int


def capacities(
    kinds: Sequence[LayerKind], pages: Sequence[int], counts: Sequence[int]
) -> tuple[Fraction, Fraction]:
    """Return how many requests fit, in steady decode and at their peak.

    Args:
        kinds: The model's layers.
        pages: How many pages, each one block of one layer, fit on each stage.
        counts: The number of groups of each kind, whose layers are dealt in turn.

    """
    pairs = list(zip(kinds, counts))
    blocks = _pool_size(kinds, pages, counts)
    return (
        Fraction(blocks, sum(kind.decode_blocks * count for kind, count in pairs)),
        Fraction(blocks, sum(kind.peak_blocks * count for kind, count in pairs)),
    )


def choose_group_counts(
    kinds: Sequence[LayerKind],
    pages: Sequence[int],
    default: Sequence[int],
    min_blocks: int = 0,
    max_groups: int = MAX_GROUPS,
) -> list[int]:
    """Return the number of groups for each kind of layer.

    The result is never below `default` on either capacity, nor does it shrink the
    pool to less than `min_blocks`. Within that and `max_groups`, it is within
    `TOLERANCE` of the best in steady decode. Of those it is `default` if possible,
    and otherwise one with the fewest groups.
    """
    floor = capacities(kinds, pages, default)
    options = {tuple(default): floor}
    min_blocks = max(1, min(min_blocks, _pool_size(kinds, pages, default)))
    # The pool size is set by some stage's fullest group, so few sizes can occur. For
    # each, the fewest groups that reach it beat all others on both capacities.
    pool_sizes = {
        room // fullest
        for stage, room in enumerate(pages)
        for fullest in range(1, max(k.layers_per_stage[stage] for k in kinds) + 1)
    }
    for blocks in sorted(size for size in pool_sizes if size >= min_blocks):
        if (counts := _fewest_groups(kinds, pages, blocks)) is None:
            break
        decode, peak = capacities(kinds, pages, counts)
        if sum(counts) <= max_groups and decode >= floor[0] and peak >= floor[1]:
            options[counts] = decode, peak
    best = max(decode for decode, _ in options.values())
    near = [c for c, (decode, _) in options.items() if decode >= best * (1 - TOLERANCE)]
    return list(min(near, key=lambda c: (c != tuple(default), sum(c), -options[c][0])))


def _pool_size(
    kinds: Sequence[LayerKind], pages: Sequence[int], counts: Sequence[int]
) -> int:
    fullest = (
        max(-(-kind.layers_per_stage[stage] // n) for kind, n in zip(kinds, counts))
        for stage in range(len(pages))
    )
    return min(room // layers for room, layers in zip(pages, fullest) if layers)


def _fewest_groups(
    kinds: Sequence[LayerKind], pages: Sequence[int], blocks: int
) -> tuple[int, ...] | None:
    """The smallest counts that give a pool of `blocks`, or None if none does."""
    counts = []
    for kind in kinds:
        held = [
            (n, room // blocks) for n, room in zip(kind.layers_per_stage, pages) if n
        ]
        if not all(slots for _, slots in held):
            return None
        counts.append(max(-(-n // slots) for n, slots in held))
    return tuple(counts)
