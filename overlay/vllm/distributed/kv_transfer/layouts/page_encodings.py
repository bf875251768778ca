# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How a layer's page is encoded, and so where it may be cut.

A page's shape is heads x rows x bytes, but a kernel need not store it row by row.
An indexer keeps the values of 64 rows, and then their scales. A cut that ignored
this would move the right number of bytes to the wrong places. So a page may be cut
only as far as its encoding is listed here.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from vllm.distributed.kv_transfer.value_formats import stores_rows
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode
from vllm.v1.worker.utils import select_common_block_size

# These differ from another backend only in how they read a page.
_STORES_AS = {
    "DEEPSEEK_V41_CANDIDATE_INDEXER": "DEEPSEEK_V41_INDEXER",
    "DEEPSEEK_V41_SPARSE_INDEXER": "DEEPSEEK_V41_INDEXER",
}
# An FP8 indexer's row is so many bytes of values, and of scale.
_INDEXER_ROW = (128, 4)


class PageEncoding(NamedTuple):
    """Each head of a page is a run of tiles.

    Attributes:
        name: Pages of different names hold different bytes for the same tokens.
        tile_rows: A page can be cut between tiles of this many rows.
        planes: If known, how a tile is laid out. Each `(count, width)` stands for
            `count` planes, and a plane holds `width` bytes of every row of the tile.

    """

    name: str
    tile_rows: int = 1
    planes: tuple[tuple[int, int], ...] = ()

    def plane_views(self, pages: torch.Tensor) -> Iterator[torch.Tensor]:
        """Byte `[B, H, N, C]` pages as `[B, H, tiles, tile_rows, count, width]`."""
        num_pages, heads, rows, row_bytes = pages.shape
        offset, tile = pages.storage_offset(), self.tile_rows
        for count, width in self.planes:
            yield pages.as_strided(
                (num_pages, heads, rows // tile, tile, count, width),
                (*pages.stride()[:2], tile * row_bytes, width, tile * width, 1),
                offset,
            )
            offset += tile * count * width

    def zero_rows(self, page: torch.Tensor, start: int, stop: int) -> None:
        """Zero rows of a `[1, H, N, C]` page. Without planes, in whole tiles."""
        tile = self.tile_rows
        if start % tile == stop % tile == 0:
            page[:, :, start:stop].zero_()
            return
        for view in self.plane_views(page.view(torch.uint8)):
            for index in range(start // tile, -(-stop // tile)):
                first = index * tile
                view[:, :, index, max(start - first, 0) : stop - first].zero_()


def describe_page(
    backend: type[AttentionBackend], spec: AttentionSpec, layer_name: str, rows: int
) -> PageEncoding:
    """The encoding of a layer whose cache is viewed in pages of `rows` rows."""
    name = _STORES_AS.get(backend.get_name(), backend.get_name())
    tokens = int(rows * spec.tokens_per_state)
    row = f"{spec.state_content_size_bytes} bytes of {spec.dtype}"
    if spec.kv_quant_mode != KVQuantMode.NONE:
        # Some platforms have an FP8 of their own.
        row += f" ({spec.kv_quant_mode.name}, {current_platform.fp8_dtype()})"
    # A packed cache is viewed in whole blocks, which a kernel may tile.
    kernel_size = select_common_block_size(tokens, [backend], [spec], [[layer_name]])
    tile = spec.get_num_kernel_states(kernel_size)
    if tile < rows and spec.page_size_padded:
        # The padding lies between the tiles.
        return PageEncoding(f"{name}'s {tile} rows of {row}", rows)
    if stores_rows(name, spec):
        return PageEncoding(f"rows of {row}")
    return PageEncoding(
        f"{name}'s rows of {row}", tile, _planes(name, spec, kernel_size)
    )


def _planes(
    name: str, spec: AttentionSpec, block_size: int
) -> tuple[tuple[int, int], ...]:
    if name == "DEEPSEEK_V32_INDEXER" and current_platform.is_cuda():
        if spec.state_content_size_bytes == sum(_INDEXER_ROW):
            return tuple((1, width) for width in _INDEXER_ROW)
    elif name == "CPU_ATTN" and spec.kv_quant_mode == KVQuantMode.NONE:
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        if _get_attn_isa(spec.dtype, block_size, spec.head_size) in ("vec", "vec16"):
            # The keys are stored column by column, and then the values by row.
            item = spec.dtype.itemsize
            return (spec.head_size, item), (1, spec.head_size_v * item)
    return ()
