# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides at a handshake whether a peer's blocks have to be cut, and how.

A pair of engines that page and group every layer alike needs no cut. Neither does a
pull whose blocks each hold a whole number of the producer's plain pages. Any other
pair gets a `PageCut` for each layer.
"""

import math
from collections.abc import Collection

from vllm.distributed.kv_transfer.layouts.block_cuts import BlockCut, Listing, Paging
from vllm.distributed.kv_transfer.layouts.group_pairing import splits_a_group
from vllm.distributed.kv_transfer.layouts.page_cuts import PageCut, rows_per_unit
from vllm.distributed.kv_transfer.layouts.sides import Planner, Side
from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheSpec, MambaSpec

logger = init_logger(__name__)

# By exact class, because a subclass may keep other blocks.
_LISTINGS = {
    FullAttentionManager: Listing.TOKENS,
    SlidingWindowManager: Listing.TOKENS,
    ChunkedLocalAttentionManager: Listing.TOKENS,
    CircularBufferManager: Listing.RING,
}
# Smaller units than this make a long prompt millions of pieces.
_FEW_TOKENS = 16
_SAME_DRAFTS = "Pass both engines the same --speculative-config."


def plan_cuts(local: Planner, remotes: Collection[Side]) -> dict[str, PageCut] | None:
    """The cut of each local layer that the remote workers hold, if any is needed.

    Raises:
        NotImplementedError: If a layer needs a cut that its encoding does not allow.

    """
    if any(_is_converted(local, remote) for remote in remotes):
        return None
    is_alike = all(_pages_alike(local, remote) for remote in remotes)
    is_split = any(splits_a_group(local.side.groups, each.groups) for each in remotes)
    if not is_split and (is_alike or all(_lands_whole(local, r) for r in remotes)):
        return None
    return {
        layer: _plan_layer(local, remote, layer, is_alike)
        for remote in remotes
        for layer in _shared_layers(local.side, remote)
    }


def _shared_layers(ours: Side, theirs: Side) -> list[str]:
    return [layer for layer in theirs.pages if layer in ours.pages]


def _has_mamba(local: Planner) -> bool:
    return any(isinstance(spec, MambaSpec) for spec in local.specs.values())


def _is_converted(local: Planner, theirs: Side) -> bool:
    """Another encoding or layout is converted after the transfer, in whole blocks."""
    return (local.converts_layout and theirs.layout != local.side.layout) or any(
        theirs.encodings.get(layer, encoding).name != encoding.name
        for layer, encoding in local.side.encodings.items()
    )


def _dcp_alike(local: Planner, theirs: Side) -> bool:
    """Whether a block here holds the tokens of one block there."""
    ours, has_mamba = local.side, _has_mamba(local)
    turns = {side.interleave for side in (ours, theirs) if side.dcp_size > 1}
    if not turns:
        return True
    if ours.groups != theirs.groups or (has_mamba and ours.tp_size != theirs.tp_size):
        return False
    if (ours.dcp_size, ours.interleave) == (theirs.dcp_size, theirs.interleave):
        return True
    return local.pulls and not has_mamba and turns == set(theirs.group_block_sizes)


def _pages_alike(local: Planner, theirs: Side) -> bool:
    ours = local.side
    return (
        ours.block_size == theirs.block_size
        and ours.split == theirs.split
        and _dcp_alike(local, theirs)
        and ours.groups.keys() == theirs.groups.keys()
        # Of the whole model, because the lists of all groups are paired.
        and all(
            spec.block_size == theirs.group_block_sizes[theirs.groups[layer]]
            for layer, spec in local.specs.items()
            if not isinstance(spec, MambaSpec)
        )
        and all(
            ours.pages[layer].rows == theirs.pages[layer].rows
            and ours.encodings.get(layer) == theirs.encodings.get(layer)
            for layer in _shared_layers(ours, theirs)
        )
    )


def _lands_whole(local: Planner, theirs: Side) -> bool:
    """Whether remote pages can be read whole, and put in order afterwards."""
    ours = local.side
    ratio, rest = divmod(ours.block_size, theirs.block_size)
    managers = {group.manager_cls for group in local.cache_groups}
    return (
        local.pulls
        and ratio > 1
        and not (rest or _has_mamba(local))
        # Only a cut checks that a window is covered, but it must know the manager.
        and not (local.is_hybrid and managers <= _LISTINGS.keys())
        and ours.dcp_size == theirs.dcp_size == 1
        and ours.groups.keys() == theirs.groups.keys()
        and ours.split == theirs.split == 1
        and all(
            ours.pages[layer].rows == ratio * theirs.pages[layer].rows
            and ours.encodings[layer].tile_rows == 1
            and layer in local.reorderable
            and local.specs[layer].page_size_padded is None
            for layer in _shared_layers(ours, theirs)
        )
    )


def _plan_state(ours: Side, theirs: Side, layer: str, spec: MambaSpec) -> PageCut:
    for name, shape in ours.pages[layer].shapes.items():
        other = theirs.pages[layer].shapes.get(name)
        if spec.tp_replicated and other and other[1:] != shape[1:]:
            raise NotImplementedError(
                f"The state of {layer} has another size on engine {theirs.engine_id}, "
                f"and it is not known how to cut it. {_SAME_DRAFTS}"
            )
    here, there = (Paging(1, 1, side.pages[layer].num_pages) for side in (ours, theirs))
    groups = ours.groups[layer], theirs.groups[layer]
    return PageCut(BlockCut(*groups, Listing.BLOCKS, 1, here, there))


def _paging(side: Side, layer: str, spec: KVCacheSpec, is_sharded: bool) -> Paging:
    pages = side.pages[layer]
    size = side.group_block_sizes[side.groups[layer]]
    dcp = (side.dcp_size, side.interleave) if is_sharded else (1, 1)
    return Paging(size, int(pages.rows * spec.tokens_per_state), pages.num_pages, *dcp)


def _plan_layer(local: Planner, theirs: Side, layer: str, is_alike: bool) -> PageCut:
    ours, spec = local.side, local.specs[layer]
    group = local.cache_groups[ours.groups[layer]]
    is_sharded = group.dcp_sharded and not isinstance(spec, MambaSpec)
    _check_dcp_peers(ours, theirs, layer, is_sharded)
    if isinstance(spec, MambaSpec):
        return _plan_state(ours, theirs, layer, spec)

    encodings = ours.encodings[layer], theirs.encodings[layer]
    here, there = (_paging(side, layer, spec, is_sharded) for side in (ours, theirs))
    sizes = here.block_size, there.block_size
    pages = here.page_size, there.page_size
    listing = _LISTINGS.get(group.manager_cls, Listing.BLOCKS)
    if listing is Listing.RING and sizes[0] == sizes[1]:
        listing = Listing.BLOCKS
    # A push's consumer may plan no cut here, and then expects whole blocks.
    if is_alike and group.manager_cls is not FullAttentionManager:
        listing = Listing.BLOCKS
    turns = [side.interleave for side in (here, there) if side.dcp_size > 1]
    most = 1 if listing is Listing.RING else math.gcd(*pages, *turns)

    most_rows, rest = divmod(most, spec.tokens_per_state)
    rows = None if rest else rows_per_unit(int(most_rows), *encodings)
    cure = _cure(local, theirs, listing, sizes, turns)
    is_listed = listing is Listing.TOKENS or (
        not turns and (listing is Listing.RING or sizes[0] == sizes[1])
    )
    if rows is None or not is_listed:
        raise NotImplementedError(
            f"The blocks of {layer} hold {sizes[0]} tokens here and {sizes[1]} on "
            f"engine {theirs.engine_id}, and it is not known how to cut those of "
            f"{encodings[0].name if rows is None else group.manager_cls.__name__}. "
            + cure
        )
    unit = int(rows * spec.tokens_per_state)
    if listing is Listing.TOKENS and unit < min(_FEW_TOKENS, *pages):
        logger.warning_once(
            "KV moves in pieces of %d tokens, which is slow for long prompts. %s",
            unit,
            cure,
        )
    params = group.manager_config.params
    cut = BlockCut(
        ours.groups[layer],
        theirs.groups[layer],
        listing,
        unit,
        here,
        there,
        window=getattr(params, "sliding_window", 0),
        reach=group.sliding_window_reach,
        chunk=getattr(params, "attention_chunk_size", 0),
        is_whole=is_alike,
    )
    return PageCut(cut, rows, encodings)


def _check_dcp_peers(ours: Side, theirs: Side, layer: str, is_sharded: bool) -> None:
    """With DCP on both sides, a rank meets only those that hold tokens of its own."""
    if min(ours.dcp_size, theirs.dcp_size) == 1:
        return
    if is_sharded and ours.interleave != theirs.interleave:
        raise NotImplementedError(
            f"DCP shares out {layer} by {ours.interleave} tokens here, and by "
            f"{theirs.interleave} on engine {theirs.engine_id}. Pass both engines "
            "the same --block-size and --cp-kv-cache-interleave-size."
        )
    if not is_sharded and ours.tp_size != theirs.tp_size:
        raise NotImplementedError(
            f"DCP does not share out {layer}, so two engines with DCP need one tensor "
            "parallel size. Or set decode_context_parallel_size=1 on one of them."
        )


def _cure(
    local: Planner,
    theirs: Side,
    listing: Listing,
    sizes: tuple[int, int],
    turns: list[int],
) -> str:
    size = max(sizes)
    if turns and listing is not Listing.TOKENS:
        return "Pass both engines the same parallel sizes and --block-size."
    if turns and min(turns) < min(sizes):
        return (
            f"Pass --block-size={size} to both engines, and "
            f"--cp-kv-cache-interleave-size={size} to each that has DCP."
        )
    if listing is Listing.RING:
        return _SAME_DRAFTS
    if _has_mamba(local) or theirs.tp_size == local.side.tp_size:
        # A Mamba hybrid accepts any size from the one that it chose upwards.
        return f"Pass --block-size={size} to both engines."
    return (
        "Pass both engines the same --block-size. If they have that, pass them "
        "--disable-hybrid-kv-cache-manager, or the same tensor parallel size."
    )
