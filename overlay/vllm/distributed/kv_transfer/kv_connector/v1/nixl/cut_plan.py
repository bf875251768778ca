# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides at a handshake whether a peer's blocks have to be cut, and how.

A pair of engines that page every layer alike needs no cut, and neither does a pull
whose blocks each hold a whole number of the producer's plain pages. Any other pair
gets a `PageCut` for each layer.
"""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_checksum.checksum import kv_checksum_enabled
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlAgentMetadata
from vllm.distributed.kv_transfer.layouts.block_cuts import BlockCut, Listing, Paging
from vllm.distributed.kv_transfer.layouts.group_pairing import splits_a_group
from vllm.distributed.kv_transfer.layouts.page_cuts import PageCut, rows_per_unit
from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import MambaSpec

if TYPE_CHECKING:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import (
        NixlBaseConnectorWorker as Worker,
    )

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


def plan_cuts(
    worker: "Worker", remotes: Collection[NixlAgentMetadata]
) -> dict[str, PageCut] | None:
    """The cut of each local layer that the remote workers hold, if any is needed.

    Raises:
        NotImplementedError: If a layer needs a cut that its encoding does not allow.

    """
    if not all(_can_cut(worker, remote) for remote in remotes):
        return None
    is_alike = all(_pages_alike(worker, remote) for remote in remotes)
    if (
        not any(
            splits_a_group(worker._model_groups(), remote.layer_group_ids)
            for remote in remotes
        )
        and (is_alike or all(_lands_whole(worker, remote) for remote in remotes))
    ):
        return None
    return {
        layer: _plan_layer(worker, remote, layer, is_alike)
        for remote in remotes
        for layer in _shared_layers(worker, remote)
    }


def _shared_layers(worker: "Worker", remote: NixlAgentMetadata) -> list[str]:
    return [name for name in remote.layer_meta_tensors if name in worker._layer_views]


def _rows(worker: "Worker", remote: NixlAgentMetadata, layer: str) -> tuple[int, int]:
    """The rows of a layer's page, here and there."""
    view = next(iter(worker._layer_views[layer][0].values()))
    _, shape, _ = next(iter(remote.layer_meta_tensors[layer].values()))
    return view.shape[2], shape[2]


def _can_cut(worker: "Worker", remote: NixlAgentMetadata) -> bool:
    """If not, the pair is served or refused as with a peer that cannot cut."""
    ours, theirs = worker._page_encodings, remote.page_encodings
    return (
        ours is not None
        and theirs is not None
        and bool(remote.group_block_sizes)
        and not worker._mixed_mem_types
        # Checksums are compared block by block.
        and not kv_checksum_enabled(worker.vllm_config)
        and len(set(remote.region_mem_types or ())) <= 1
        # Another encoding or layout is converted after the transfer, in whole blocks.
        and all(theirs.get(layer, e).name == e.name for layer, e in ours.items())
        and not (
            worker.kv_transfer_config.enable_permute_local_kv
            and remote.kv_cache_layout != worker.transfer_kv_cache_layout
        )
    )


def _interleave(worker: "Worker") -> int:
    size: int = worker.vllm_config.parallel_config.cp_kv_cache_interleave_size
    return size


def _dcp_alike(worker: "Worker", remote: NixlAgentMetadata) -> bool:
    """Whether a block here holds the tokens of one block there."""
    sides = (
        (worker.dcp_size, _interleave(worker)),
        (remote.dcp_size, remote.dcp_interleave),
    )
    turns = {interleave for size, interleave in sides if size > 1}
    if not turns:
        return True
    groups = worker.kv_cache_config.transfer_group_index_by_layer
    if any(remote.layer_group_ids.get(layer) != g for layer, g in groups.items()):
        return False
    if worker._has_mamba and remote.tp_size != worker.transfer_tp_size:
        return False
    return sides[0] == sides[1] or (
        worker._TRANSFER_MODE == "pull"
        and not worker._has_mamba
        and turns == set(remote.group_block_sizes)
    )


def _pages_alike(worker: "Worker", remote: NixlAgentMetadata) -> bool:
    split = max(remote.physical_blocks_per_group, default=1)
    ours, theirs = worker._page_encodings or {}, remote.page_encodings or {}
    return (
        worker.block_size == remote.block_size
        and worker._physical_blocks_per_logical_kv_block == split
        and _dcp_alike(worker, remote)
        and worker._model_specs.keys() == remote.layer_group_ids.keys()
        # Of the whole model, because the lists of all groups are paired.
        and all(
            spec.block_size == remote.group_block_sizes[remote.layer_group_ids[layer]]
            for layer, spec in worker._model_specs.items()
            if not isinstance(spec, MambaSpec)
        )
        and all(
            len(set(_rows(worker, remote, layer))) == 1
            and ours.get(layer) == theirs.get(layer)
            for layer in _shared_layers(worker, remote)
        )
    )


def _lands_whole(worker: "Worker", remote: NixlAgentMetadata) -> bool:
    """Whether remote pages can be read whole, and put in order afterwards."""
    ratio, rest = divmod(worker.block_size, remote.block_size)
    splits = worker._physical_blocks_per_group + remote.physical_blocks_per_group
    encodings = worker._page_encodings or {}
    managers = {g.manager_cls for g in worker.kv_cache_config.transfer_groups}
    return (
        worker._TRANSFER_MODE == "pull"
        and ratio > 1
        and not (rest or worker._has_mamba or worker.use_host_buffer)
        # Only a cut checks that a window is covered, but it must know the manager.
        and not (worker._is_hma_required and managers <= _LISTINGS.keys())
        and worker.dcp_size == remote.dcp_size == 1
        and worker._model_specs.keys() == remote.layer_group_ids.keys()
        and set(splits) == {1}
        and all(
            (rows := _rows(worker, remote, layer))[0] == ratio * rows[1]
            and encodings[layer].tile_rows == 1
            and worker._layer_views[layer][1]
            and worker._layer_specs[layer].page_size_padded is None
            for layer in _shared_layers(worker, remote)
        )
    )


def _plan_layer(
    worker: "Worker", remote: NixlAgentMetadata, layer: str, is_alike: bool
) -> PageCut:
    config, spec = worker.kv_cache_config, worker._layer_specs[layer]
    indices = config.transfer_group_index_by_layer[layer], remote.layer_group_ids[layer]
    group = config.transfer_groups[indices[0]]
    num_pages = (
        worker.region_num_blocks[worker._region_by_layer[layer]],
        (remote.region_num_blocks or [])[remote.region_of(layer)],
    )
    is_sharded = group.dcp_sharded and not isinstance(spec, MambaSpec)
    _check_dcp_peers(worker, remote, layer, is_sharded)
    if isinstance(spec, MambaSpec):
        for name, view in worker._layer_views[layer][0].items():
            theirs = remote.layer_meta_tensors[layer].get(name)
            if spec.tp_replicated and theirs and theirs[1][1:] != view.shape[1:]:
                raise NotImplementedError(
                    f"The state of {layer} has another size on engine "
                    f"{remote.engine_id}, and it is not known how to cut it. "
                    + _SAME_DRAFTS
                )
        here, there = (Paging(1, 1, count) for count in num_pages)
        return PageCut(BlockCut(*indices, Listing.BLOCKS, 1, here, there))

    assert worker._page_encodings is not None and remote.page_encodings is not None
    encodings = worker._page_encodings[layer], remote.page_encodings[layer]
    sizes = group.block_size, remote.group_block_sizes[indices[1]]
    pages = [int(rows * spec.tokens_per_state) for rows in _rows(worker, remote, layer)]
    here, there = map(Paging, sizes, pages, num_pages)
    listing = _LISTINGS.get(group.manager_cls, Listing.BLOCKS)
    is_window = group.manager_cls is not FullAttentionManager
    if (listing is Listing.RING and sizes[0] == sizes[1]) or (is_alike and is_window):
        listing = Listing.BLOCKS
    if is_sharded and worker.dcp_size > 1:
        here = here._replace(dcp_size=worker.dcp_size, interleave=_interleave(worker))
    if is_sharded and remote.dcp_size > 1:
        there = there._replace(
            dcp_size=remote.dcp_size, interleave=remote.dcp_interleave
        )
    turns = [side.interleave for side in (here, there) if side.dcp_size > 1]
    most = 1 if listing is Listing.RING else math.gcd(*pages, *turns)

    most_rows, rest = divmod(most, spec.tokens_per_state)
    rows = None if rest else rows_per_unit(int(most_rows), *encodings)
    cure = _cure(worker, remote, listing, sizes, turns)
    is_listed = listing is Listing.TOKENS or (
        not turns and (listing is Listing.RING or sizes[0] == sizes[1])
    )
    if rows is None or not is_listed:
        raise NotImplementedError(
            f"The blocks of {layer} hold {sizes[0]} tokens here and {sizes[1]} on "
            f"engine {remote.engine_id}, and it is not known how to cut those of "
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
        *indices,
        listing,
        unit,
        here,
        there,
        window=getattr(params, "sliding_window", 0),
        reach=group.sliding_window_reach,
        chunk=getattr(params, "attention_chunk_size", 0),
    )
    return PageCut(cut, rows, encodings)


def _check_dcp_peers(
    worker: "Worker", remote: NixlAgentMetadata, layer: str, is_sharded: bool
) -> None:
    """With DCP on both sides, a rank meets only those that hold tokens of its own."""
    if min(worker.dcp_size, remote.dcp_size) == 1:
        return
    if is_sharded and _interleave(worker) != remote.dcp_interleave:
        raise NotImplementedError(
            f"DCP shares out {layer} by {_interleave(worker)} tokens here, and by "
            f"{remote.dcp_interleave} on engine {remote.engine_id}. Pass both engines "
            "the same --block-size and --cp-kv-cache-interleave-size."
        )
    if not is_sharded and remote.tp_size != worker.transfer_tp_size:
        raise NotImplementedError(
            f"DCP does not share out {layer}, so two engines with DCP need one tensor "
            "parallel size. Or set decode_context_parallel_size=1 on one of them."
        )


def _cure(
    worker: "Worker",
    remote: NixlAgentMetadata,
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
    if worker._has_mamba or remote.tp_size == worker.transfer_tp_size:
        # A Mamba hybrid accepts any size from the one that it chose upwards.
        return f"Pass --block-size={size} to both engines."
    return (
        "Pass both engines the same --block-size. If they have that, pass them "
        "--disable-hybrid-kv-cache-manager, or the same tensor parallel size."
    )
