# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lays a worker's pages out in a slot."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, group_kernel_blocks
from vllm.v1.kv_offload.base import (
    CanonicalKVCacheRef,
    CanonicalKVCaches,
    CanonicalKVCacheTensor,
)
from vllm.v1.kv_offload.config import OffloadingConfig

from ..offloading.canonical_mapping import derive_canonical_mappings
from .parts import Layer, cut
from .store_client.messages import Group


@dataclass
class Pages(CanonicalKVCaches):
    """A slot holds one group's chunk: for each tensor, its blocks in a row.

    Attributes:
        rows: Where each tensor's row lies in a slot.
        blocks_per_chunk: For each group.
        formats: By the store's format, group id and layer, what another engine must
            share to read its parts.

    """

    rows: list[range] = field(default_factory=list)
    slot_bytes: int = 0
    blocks_per_chunk: list[int] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    formats: dict[int, dict[int, dict[str, str]]] = field(default_factory=dict)


def kind_of(group: KVCacheGroup) -> Hashable:
    """Groups of one kind keep the same tokens."""
    return group.manager_config, group.block_size


def _contiguous_runs(cache: torch.Tensor, num_blocks: int) -> list[torch.Tensor]:
    """Views, each of shape (blocks, bytes), that together cover a layer's cache."""
    blocks = group_kernel_blocks(cache, num_blocks)
    size = blocks.element_size()
    axes = sorted(
        (stride * size, length)
        for stride, length in zip(blocks.stride()[1:], blocks.shape[1:])
        if length > 1
    )
    run = size
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    steps = [range(0, stride * length, stride) for stride, length in axes]
    return [
        torch.empty(0, dtype=torch.int8, device=cache.device).set_(
            cache.untyped_storage(),
            blocks.storage_offset() * size + sum(offsets),
            (num_blocks, run),
            (blocks.stride(0) * size, 1),
        )
        for offsets in itertools.product(*steps)
    ]


def describe_pages(
    vllm_config: VllmConfig,
    kv_cache_config: KVCacheConfig,
    kv_caches: dict[str, torch.Tensor],
    offloading: OffloadingConfig,
    versions: tuple[int, ...],
) -> Pages:
    mappings = derive_canonical_mappings(
        vllm_config, kv_cache_config, kv_caches, per_stage=True
    )
    pages = Pages([], [], formats={version: {} for version in versions})
    kinds = [kind_of(group) for group in kv_cache_config.kv_cache_groups]
    for each in offloading.groups:
        group_id, blocks = each.group_id, offloading.blocks_per_chunk_of(each)
        kind = kinds.index(kinds[group_id])
        group = Group(
            {version: [] for version in versions}, kind, each.tokens_per_block
        )
        for version in versions:
            pages.formats[version][group_id] = {}
        refs, end = [], 0
        for name, spec in kv_cache_config.kv_cache_groups[
            group_id
        ].kv_cache_specs.items():
            cache, start = kv_caches[name], end
            runs = _contiguous_runs(cache, kv_cache_config.num_blocks)
            for run in runs:
                refs.append(CanonicalKVCacheRef(len(pages.tensors), run.shape[1]))
                pages.tensors.append(CanonicalKVCacheTensor(run, run.shape[1]))
                pages.rows.append(range(end, end := end + run.shape[1] * blocks))
            if end - start < spec.real_page_size_bytes * blocks:
                raise NotImplementedError(
                    f"The AIBrix connector cannot store layer {name}, whose cache "
                    "tensor covers only part of its page."
                )
            mapping = mappings.get(name) if len(runs) == 1 else None
            num_pages = blocks * (len(cache) // kv_cache_config.num_blocks)
            place = range(start, end), len(runs), num_pages
            layer = Layer(vllm_config, name, spec, cache, mapping, *place)
            for version in versions:
                parts, meaning = cut(layer, version, is_written=version == versions[0])
                group.parts[version] += parts
                pages.formats[version][group_id][name] = meaning
        pages.group_data_refs.append(refs)
        pages.groups.append(group)
        pages.blocks_per_chunk.append(blocks)
        pages.slot_bytes = max(pages.slot_bytes, end)
    return pages
