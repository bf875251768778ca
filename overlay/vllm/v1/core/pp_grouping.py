# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Regroups a hybrid model's KV layers for its pipeline stages and their memory."""

import copy
from dataclasses import replace

import vllm.envs as envs
import vllm.v1.core.kv_cache_planning as planning
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.pp_group_search import LayerKind, capacities, choose_group_counts
from vllm.v1.kv_cache_interface import (
    HiddenStateCacheSpec,
    KVCacheGroup,
    KVCacheLayerConfig,
    MambaSpec,
)

logger = init_logger(__name__)

_Layers = dict[str, KVCacheLayerConfig]


def regroup_for_pipeline(
    vllm_config: VllmConfig,
    layer_configs: list[_Layers],
    available_memory: list[int],
    groups: list[KVCacheGroup],
) -> list[KVCacheGroup] | None:
    """Return groups that hold more tokens than the default `groups`, or None.

    Args:
        vllm_config: The global VllmConfig.
        layer_configs: Each worker's layers, in rank order.
        available_memory: Each worker's memory for the KV cache, in bytes.
        groups: From `get_global_kv_cache_groups`.

    """
    if not (_is_enabled(vllm_config) and _are_interchangeable(vllm_config, groups)):
        return None
    # Dealing layers in rank order spreads each stage's evenly over the groups.
    order = dict.fromkeys(name for worker in layer_configs for name in worker)
    group_of = {name: i for i, group in enumerate(groups) for name in group.layer_names}
    layers = {}
    for name in order:
        group = groups[group_of[name]]
        layers[name] = KVCacheLayerConfig(
            group.manager_config, group.kv_cache_specs[name]
        )
    buckets = planning._bucket_layers(layers)
    default = [sorted({group_of[name] for name in bucket}) for bucket in buckets]
    default_counts = [len(ids) for ids in default]
    if sum(default_counts) != len(groups):
        return None

    specs = [layer.spec for layer in layers.values()]
    page_bytes = planning._get_layer_block_stride(specs[0])
    pages = [max(memory, 0) // page_bytes for memory in available_memory]
    at_peak = _with_fitted_length(vllm_config, layer_configs, available_memory, groups)
    decoding = copy.copy(at_peak)
    decoding.scheduler_config = copy.copy(at_peak.scheduler_config)
    decoding.scheduler_config.max_num_batched_tokens = 0
    kinds = [
        LayerKind(
            [len(bucket.keys() & worker.keys()) for worker in layer_configs],
            groups[ids[0]].max_allocated_blocks_per_request(decoding),
            groups[ids[0]].max_allocated_blocks_per_request(at_peak),
        )
        for bucket, ids in zip(buckets, default)
    ]
    # Full CUDA graphs of a Mamba model need a block for each sequence.
    has_state = any(isinstance(spec, MambaSpec) for spec in specs)
    min_blocks = vllm_config.scheduler_config.max_num_seqs if has_state else 0
    counts = choose_group_counts(kinds, pages, default_counts, min_blocks)
    if counts == default_counts:
        return None
    before, after = (capacities(kinds, pages, c)[0] for c in (default_counts, counts))
    logger.info(
        "Using %d KV cache groups instead of %d to suit the pipeline stages: room "
        "for %.2f full-length requests in decode instead of %.2f. Set "
        "VLLM_PP_KV_CACHE_GROUPING=0 to keep the default groups.",
        sum(counts),
        len(groups),
        after,
        before,
    )
    return [
        replace(
            groups[ids[0]],
            kv_cache_specs={name: bucket[name].spec for name in list(bucket)[i::count]},
        )
        for bucket, ids, count in zip(buckets, default, counts)
        for i in range(count)
    ]


def _is_enabled(vllm_config: VllmConfig) -> bool:
    if vllm_config.parallel_config.pipeline_parallel_size == 1:
        return False
    setting = envs.VLLM_PP_KV_CACHE_GROUPING
    transfer = vllm_config.kv_transfer_config
    if setting == "auto":
        # A connector's peers and stored keys may rely on the default groups.
        return transfer is None or not transfer.is_kv_transfer_instance
    if setting == "1" and transfer is not None and transfer.enable_kv_checksum:
        raise ValueError(
            "enable_kv_checksum compares KV cache groups, so it could verify nothing "
            "between engines that choose their own. Set VLLM_PP_KV_CACHE_GROUPING=0, "
            "or turn enable_kv_checksum off."
        )
    return setting == "1"


def _are_interchangeable(vllm_config: VllmConfig, groups: list[KVCacheGroup]) -> bool:
    """Whether layers can be regrouped: equal pages, and a pool sized by memory."""
    specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
    builder = planning.get_kv_cache_config_builder(vllm_config)
    layout = vllm_config.cache_config.get_resolved_kv_cache_layout()
    return (
        len(groups) > 1
        and type(builder) is planning.DefaultKVCacheConfigBuilder
        and not vllm_config.model_config.supports_kv_cache_grouping
        and vllm_config.attention_config.hisparse_config is None
        and vllm_config.cache_config.num_gpu_blocks_override is None
        and not layout.is_block_outermost
        and not any(isinstance(spec, HiddenStateCacheSpec) for spec in specs)
        and len({planning._get_layer_block_stride(spec) for spec in specs}) == 1
    )


def _with_fitted_length(
    vllm_config: VllmConfig,
    layer_configs: list[_Layers],
    available_memory: list[int],
    groups: list[KVCacheGroup],
) -> VllmConfig:
    """Under `--max-model-len auto`, compare at the length that `groups` would get,
    so that regrouping never shortens it."""
    if vllm_config.model_config.original_max_model_len != -1:
        return vllm_config
    builder = planning.get_kv_cache_config_builder(vllm_config)
    lengths = []
    for worker, memory in zip(layer_configs, available_memory):
        if worker:
            own = [group.for_layers(worker) for group in groups]
            memory -= planning._pool_bytes_per_block(vllm_config, own)  # The null block
            lengths.append(
                planning._estimate_max_model_len_from_groups(
                    builder, vllm_config, own, memory
                )
            )
    fitted = copy.copy(vllm_config)
    fitted.model_config = copy.copy(vllm_config.model_config)
    fitted.model_config.max_model_len = max(min(lengths), 1)
    return fitted
