# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Cuts a layer's row of a slot into the parts that are stored, in either format.

Both formats name a part by its layer and KV head, so that any TP size can read it.
Format 2 does so for more layers. What format 1 gives may never change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import regex as re
import torch

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.layouts.row_backends import is_row_backend
from vllm.distributed.kv_transfer.value_formats import PLAIN, stores_rows, value_format
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheSpec,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
)
from vllm.v1.kv_offload.base import CanonicalPageMapping

from .store_client.messages import Part
from .store_client.objects import part_id

logger = init_logger(__name__)

_NVIDIA_BACKENDS = ("CUTLASS", "FLASHINFER", "FLASHMLA", "FLASH_ATTN_MLA", "TOKENSPEED")

# A layer's parts, and what another engine's must agree on to be the same bytes.
Cut = tuple[list[Part], list[Any]]


class Layer(NamedTuple):
    """A layer's cache, and its row in a slot, which holds a chunk's pages.

    Attributes:
        mapping: Where vLLM puts this rank's bytes among those of all ranks.
        num_runs: In how many pieces a block lies in the cache.
        num_pages: The pages of a chunk. A kernel may split a block into several.

    """

    config: VllmConfig
    name: str
    spec: KVCacheSpec
    cache: torch.Tensor
    mapping: CanonicalPageMapping | None
    row: range
    num_runs: int
    num_pages: int

    @property
    def backend(self) -> str | None:
        module = self.config.compilation_config.static_forward_context.get(self.name)
        return module.get_attn_backend().get_name() if module else None

    @property
    def is_mapped(self) -> bool:
        return bool(self.mapping and self.mapping.parallelism_agnostic)

    @property
    def axes(self) -> list[int]:
        """The order in memory."""
        cache = self.cache
        return sorted(
            (a for a in range(cache.ndim) if cache.shape[a] > 1), key=cache.stride
        )

    def whole(self, strand: str, num_writers: int = 1, writer_index: int = 0) -> Part:
        place = self.row.start, (len(self.row),), (1,)
        return Part(
            part_id(self.name, strand), *place, num_writers, writer_index, strand
        )

    def heads(self, shard: int, num_writers: int, writer_index: int) -> Iterator[Part]:
        """Each is (page, token, content), whatever the order in memory."""
        _, count, rows, content = self.cache.shape
        size = self.cache.element_size()
        for head in range(count):
            yield Part(
                part_id(self.name, strand := f"head {shard * count + head}"),
                self.row.start + head * self.cache.stride(1) * size,
                (self.num_pages, rows, content * size),
                (len(self.row) // self.num_pages, self.cache.stride(2) * size, 1),
                num_writers,
                writer_index,
                strand,
            )


def _meaning(layer: Layer) -> list[str]:
    """The format of the values, where the rest of a chunk's name does not imply it."""
    module = layer.config.compilation_config.static_forward_context.get(layer.name)
    meaning = value_format(module, layer.spec)
    backend = layer.backend or ""
    is_implied = (
        meaning == PLAIN
        or isinstance(layer.spec, MambaSpec)
        or current_platform.is_cpu()
        # No other vendor's FP8 is stored under these names.
        or backend.startswith(_NVIDIA_BACKENDS)
        and isinstance(layer.spec, AttentionSpec)
        and stores_rows(backend, layer.spec)
    )
    return [] if is_implied else [meaning]


def _encoding(layer: Layer) -> list[Any]:
    if isinstance(spec := layer.spec, MambaSpec):
        state = [spec.mamba_type.name, spec.shapes, spec.dtypes]
        return [*state, spec.component_alignment, layer.cache.dtype]
    # Some kernels arrange the bytes of a head in their own way.
    if not isinstance(spec, AttentionSpec):
        return [layer.backend, spec, layer.cache.dtype]
    row = [spec.dtype, spec.kv_quant_mode.name, spec.head_size]
    return [layer.backend, *row, layer.cache.dtype]


def _head_counts(value: Any, query_heads: int, name: str = "") -> Iterator[int]:
    """Every number of KV heads that a configuration names, at any depth."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _head_counts(item, query_heads, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _head_counts(item, query_heads, name)
    elif isinstance(value, int) and value > 0:
        if re.search("key_value_heads|kv_heads|head_kv|(attention|query)_group", name):
            yield value
        elif name == "n_heads_in_group":
            yield query_heads // value


def _knows_replicas(vllm_config: VllmConfig) -> bool:
    """The mapping takes each layer to have the model's number of KV heads.

    With more ranks than that, it would take distinct heads of a layer that has more
    for replicas of one.
    """
    model, speculative = vllm_config.model_config, vllm_config.speculative_config
    total = model.get_total_num_kv_heads()
    config = model.hf_text_config.to_dict()
    counts = [total, *_head_counts(config, config.get("num_attention_heads") or 0)]
    if speculative and speculative.draft_model_config:
        counts.append(speculative.draft_model_config.get_total_num_kv_heads())
    most = max(counts)
    return bool(
        most == total or vllm_config.parallel_config.tensor_parallel_size <= total
    )


def most_kv_heads(worker: Any) -> int:
    """The most KV heads, on all ranks together, of any of a worker's layers."""
    counts = (
        getattr(module, "total_num_kv_heads", 0)
        for module in worker.get_model().modules()
        if any(hasattr(child, "get_attn_backend") for child in module.children())
    )
    return max((count for count in counts if isinstance(count, int)), default=0)


def check_head_counts(vllm_config: VllmConfig, most: int) -> None:
    """Raises ValueError if distinct heads would be stored as copies of one."""
    model = vllm_config.model_config
    total = model.get_total_num_kv_heads()
    if (
        min(most, vllm_config.parallel_config.tensor_parallel_size) > total
        and _knows_replicas(vllm_config)
        and not (model.use_mla or model.model_arch_config.per_layer_overrides)
    ):
        raise ValueError(
            f"A layer has {most} KV heads, but the model's configuration names only "
            f"{total}, so the store cannot tell which ranks hold copies. Use a tensor "
            f"parallel size of at most {total}, or remove the AIBrix connector."
        )


def _by_rank(layer: Layer) -> Cut:
    parallel = layer.config.parallel_config
    ranks = parallel.world_size // parallel.pipeline_parallel_size
    return [layer.whole(f"rank {parallel.rank % ranks}")], [
        layer.spec.block_size,
        "ranks",
        parallel.tensor_parallel_size,
        parallel.prefill_context_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.cp_kv_cache_interleave_size,
        *layer.cache.shape[1:],
        layer.axes,
    ]


def _in_format_1(layer: Layer) -> Cut:
    if (mapping := layer.mapping) and layer.is_mapped:
        writers = mapping.num_writers, mapping.writer_index
        size, shape = layer.spec.block_size, layer.cache.shape
        if isinstance(layer.spec, MLAAttentionSpec):
            return [layer.whole("latent", *writers)], [size, "latent", *shape[1:]]
        if layer.cache.ndim == 4 and _knows_replicas(layer.config):
            parts = [*layer.heads(mapping.head_shard, *writers)]
            return parts, [size, "heads", *shape[2:]]
    return _by_rank(layer)


def _total_heads(layer: Layer) -> int:
    """Ranks with one head each may hold copies. Where that is not certain they are
    taken to differ, which costs room but is never wrong."""
    config, count = layer.config, layer.cache.shape[1]
    tp, arch = (
        config.parallel_config.tensor_parallel_size,
        config.model_config.model_arch_config,
    )
    index = re.search(r"\blayers\.(\d+)\.", layer.name)
    module = config.compilation_config.static_forward_context.get(layer.name)
    total = None
    if arch.per_layer_overrides and not getattr(module, "is_draft_layer", False):
        if index and int(index[1]) < len(arch.per_layer_overrides):
            total = arch[int(index[1])].total_num_kv_heads
    elif layer.is_mapped and _knows_replicas(config):
        total = config.model_config.get_total_num_kv_heads()
    return int(total if count == 1 and total and tp % total == 0 else count * tp)


def _in_format_2(layer: Layer) -> Cut:
    spec, cache, parallel = layer.spec, layer.cache, layer.config.parallel_config
    tp = parallel.tensor_parallel_size
    rank = parallel.rank % tp
    shares_tokens = (
        parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size
        > 1
    )
    if shares_tokens or not isinstance(spec, AttentionSpec):
        return _by_rank(layer)
    if spec.max_tp_shards == 1 or (
        isinstance(spec, MLAAttentionSpec) and layer.is_mapped
    ):
        shape = [
            spec.block_size,
            "latent",
            *cache.shape[1:],
            layer.axes,
            layer.num_runs,
        ]
        return [layer.whole("latent", tp, rank)], shape
    is_plain = (
        spec.kv_quant_mode in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
        and spec.state_content_bytes is None
        and spec.num_head_slots is None
        and not isinstance(spec, MLAAttentionSpec)
    )
    if not (
        (is_plain or layer.is_mapped)
        and (cache.ndim, layer.num_runs, cache.stride(-1)) == (4, 1, 1)
        and cache.shape[1] == spec.num_kv_heads
    ):
        return _by_rank(layer)
    total = _total_heads(layer)
    copies = tp * spec.num_kv_heads // total
    shape = ["heads", total, cache.shape[3], str(spec.tokens_per_state)]
    # Rows follow one another alike in pages of any size.
    if not (
        is_plain and is_row_backend(layer.backend or "", current_platform.is_cuda())
    ):
        shape.append(cache.shape[2])
    return [*layer.heads(rank // copies, copies, rank % copies)], shape


def cut(layer: Layer, version: int, is_written: bool) -> tuple[list[Part], str]:
    """A layer's parts in a format, and what their bytes mean."""
    parts, shape = (_in_format_1 if version == 1 else _in_format_2)(layer)
    if is_written and "ranks" in shape:
        logger.info_once(
            "Some layers cannot be stored by KV head, so only engines with this tensor "
            "parallel size can reuse this one's KV."
        )
    return parts, repr([*_encoding(layer), *shape, *_meaning(layer)])
