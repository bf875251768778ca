"""Paged attention in plain torch, with the page layouts of vLLM's CUDA backends."""

from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm.attention.backends.abstract import AttentionBackend
from vllm.v1.attention.backends.utils import (
    AttentionMetadataBuilder,
    get_kv_cache_layout,
)


class Builder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        self.kv_cache_spec = kv_cache_spec

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        return SimpleNamespace(
            slots=common.slot_mapping,
            starts=common.query_start_loc_cpu.tolist(),
            lengths=common.seq_lens_cpu.tolist(),
            tables=common.block_table_tensor.long(),
        )


class ReorderingBuilder(Builder):
    reorder_batch_threshold = 1


class Paged:
    def __init__(self, heads, head_size, scale, kv_heads, alibi, window, *_):
        self.num_heads, self.head_size, self.scale = heads, head_size, scale
        self.num_kv_heads, self.window = kv_heads, window

    def pages(self, cache):
        """Tensors that are indexed by block, then by token."""
        return cache.unbind(0)

    def forward(self, layer, query, key, value, cache, batch, output):
        if batch is None:
            return output
        pages = self.pages(cache)
        size = pages[0].shape[1]
        for page, entry in zip(pages, (key, value), strict=True):
            page[batch.slots // size, batch.slots % size] = entry
        for i, length in enumerate(batch.lengths):
            start, end = batch.starts[i : i + 2]
            window = self.window or length
            asking = torch.arange(length - (end - start), length)[:, None]
            seen = torch.arange(max(0, asking.min() - window + 1), length)
            where = batch.tables[i, seen // size], seen % size
            keys, values = (page[where] for page in pages)
            answer = scaled_dot_product_attention(
                *(each.transpose(0, 1) for each in (query[start:end], keys, values)),
                attn_mask=(seen <= asking) & (seen > asking - window),
                scale=self.scale,
                enable_gqa=True,
            )
            output[start:end] = answer.transpose(0, 1)
        return output


class BlockMajor(Paged):
    def pages(self, cache):
        return cache.unbind(1)


class Latent(Paged):
    """MLA's pages, for tests with no model."""

    def pages(self, cache):
        return [cache]


class PagedBackend(AttentionBackend):
    """K and V in two halves of a tensor, as FlashAttention has them."""

    accept_output_buffer = True
    get_name = staticmethod(lambda: "FLASH_ATTN_VLLM_V1")
    get_impl_cls = staticmethod(lambda: Paged)
    get_builder_cls = staticmethod(lambda: Builder)

    @staticmethod
    def get_kv_cache_shape(blocks, block_size, heads, head_size):
        return 2, blocks, block_size, heads, head_size

    @staticmethod
    def get_kv_cache_stride_order():
        return (0, 1, 3, 2, 4) if get_kv_cache_layout() == "HND" else (0, 1, 2, 3, 4)


class BlockMajorBackend(PagedBackend):
    """K and V side by side in each block, as FlashInfer has them."""

    get_name = staticmethod(lambda: "FLASHINFER_VLLM_V1")
    get_impl_cls = staticmethod(lambda: BlockMajor)
    get_builder_cls = staticmethod(lambda: ReorderingBuilder)

    @staticmethod
    def get_kv_cache_shape(blocks, block_size, heads, head_size):
        return blocks, 2, block_size, heads, head_size


class TokenMajorBackend(PagedBackend):
    """It ignores the layout that the connector asks for, as Triton's does."""

    get_name = staticmethod(lambda: "TRITON_ATTN_VLLM_V1")
    get_kv_cache_stride_order = staticmethod(lambda: (0, 1, 2, 3, 4))


class LatentBackend(PagedBackend):
    get_name = staticmethod(lambda: "TRITON_MLA_VLLM_V1")
    get_impl_cls = staticmethod(lambda: Latent)
    get_kv_cache_stride_order = staticmethod(lambda: (0, 1, 2))

    @staticmethod
    def get_kv_cache_shape(blocks, block_size, heads, head_size):
        return blocks, block_size, head_size
