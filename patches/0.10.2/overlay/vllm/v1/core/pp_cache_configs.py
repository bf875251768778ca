# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Plans the KV cache of all pipeline stages at once.

One scheduler hands out the blocks of every stage, so group `i` must mean the same
kind of layer on each, even on a stage that holds none of that kind.
"""

import copy
import math
from collections import defaultdict
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.pp_group_search import LayerKind, choose_group_counts
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroupSpec,
    KVCacheSpec,
    KVCacheTensor,
    MambaSpec,
)

logger = init_logger(__name__)

_Layers = dict[str, KVCacheSpec]


def get_pipeline_kv_cache_configs(
    vllm_config: VllmConfig, worker_layers: list[_Layers], available_memory: list[int]
) -> list[KVCacheConfig]:
    """Return each worker's part of one grouping of the model's layers.

    Args:
        vllm_config: The global VllmConfig.
        worker_layers: Each worker's KV layers, in rank order. Some must have any.
        available_memory: Each worker's memory for the KV cache, in bytes.

    Raises:
        ValueError: If a request of the maximum length does not fit.

    """
    for own, memory in zip(worker_layers, available_memory):
        kv_cache_utils.check_enough_kv_cache_memory(vllm_config, own, memory)
    layers = {name: spec for own in worker_layers for name, spec in own.items()}
    if vllm_config.scheduler_config.disable_hybrid_kv_cache_manager:
        kv_cache_utils.unify_hybrid_kv_cache_specs(layers)
    if not kv_cache_utils.is_kv_cache_page_size_uniform(layers):
        raise NotImplementedError("The model's KV layers differ in page size.")
    page_size = kv_cache_utils.get_uniform_page_size(layers)
    pages = [max(memory, 0) // page_size for memory in available_memory]
    groups = kv_cache_utils.create_kv_cache_group_specs(
        layers, _group(vllm_config, layers, worker_layers, pages)
    )

    parts = [
        [replace(g, layer_names=[n for n in g.layer_names if n in own]) for g in groups]
        for own in worker_layers
    ]
    tensors = [_share_tensors(part) for part in parts]
    num_blocks = min(
        kv_cache_utils.get_num_blocks(vllm_config, len(own), memory, page_size)
        for own, memory in zip(tensors, available_memory)
        if own
    )
    _check_capacity(vllm_config, groups, num_blocks)
    size = num_blocks * page_size
    return [
        KVCacheConfig(num_blocks, [KVCacheTensor(size, names) for names in own], part)
        for own, part in zip(tensors, parts)
    ]


def _group(
    vllm_config: VllmConfig,
    layers: _Layers,
    worker_layers: list[_Layers],
    pages: list[int],
) -> list[list[str]]:
    if kv_cache_utils.is_kv_cache_type_uniform(layers):
        return [list(layers)]
    buckets: dict[KVCacheSpec, list[str]] = defaultdict(list)
    for name, spec in layers.items():
        buckets[spec].append(name)
    # As without PP, groups are by default as large as the rarest kind of layer.
    rarest = min(map(len, buckets.values()))
    counts = [math.ceil(len(names) / rarest) for names in buckets.values()]
    if vllm_config.cache_config.num_gpu_blocks_override is None:
        decoding = copy.copy(vllm_config)
        decoding.scheduler_config = copy.copy(vllm_config.scheduler_config)
        decoding.scheduler_config.max_num_batched_tokens = 0
        kinds = [
            LayerKind(
                [len(own.keys() & names) for own in worker_layers],
                _blocks_per_request(decoding, spec),
                _blocks_per_request(vllm_config, spec),
            )
            for spec, names in buckets.items()
        ]
        # Full CUDA graphs of a Mamba model need a block for each sequence.
        has_state = any(isinstance(spec, MambaSpec) for spec in buckets)
        min_blocks = vllm_config.scheduler_config.max_num_seqs if has_state else 0
        counts = choose_group_counts(kinds, pages, counts, min_blocks)
    # Dealing layers in rank order spreads each stage's evenly over the groups.
    return [
        names[i::count]
        for names, count in zip(buckets.values(), counts)
        for i in range(count)
    ]


def _share_tensors(groups: list[KVCacheGroupSpec]) -> list[list[str]]:
    """The layers of each tensor: one from each group, as their blocks differ."""
    return [
        [group.layer_names[i] for group in groups if i < len(group.layer_names)]
        for i in range(max(len(group.layer_names) for group in groups))
    ]


def _blocks_per_request(vllm_config: VllmConfig, spec: KVCacheSpec) -> int:
    return int(spec.max_memory_usage_bytes(vllm_config) // spec.page_size_bytes)


def _check_capacity(
    vllm_config: VllmConfig, groups: list[KVCacheGroupSpec], num_blocks: int
) -> None:
    needed = sum(_blocks_per_request(vllm_config, g.kv_cache_spec) for g in groups)
    length = vllm_config.model_config.max_model_len
    if num_blocks < needed and vllm_config.cache_config.num_gpu_blocks_override is None:
        raise ValueError(
            f"A request of {length} tokens needs {needed} KV cache blocks, but the "
            f"fullest pipeline stage has room for {num_blocks}. Try increasing "
            "`gpu_memory_utilization`, decreasing `max_model_len` or another "
            "VLLM_PP_LAYER_PARTITION."
        )
    block_size = min(group.kv_cache_spec.block_size for group in groups)
    block_size *= vllm_config.parallel_config.decode_context_parallel_size
    tokens = num_blocks // len(groups) * block_size
    logger.info("GPU KV cache size: %s tokens", f"{tokens:,}")
    logger.info(
        "Maximum concurrency for %s tokens per request: %.2fx",
        f"{length:,}",
        num_blocks / needed,
    )
