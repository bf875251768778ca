"""What a real layer's cache must hold: a checksum of the tokens in every byte.

A rank's share is worked out from the same layer at TP 1, and not from what the
connector is told about it.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from testbed.sim.layers import Context
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec

# The tokens that an indexer pools into a row, and that a convolution looks back at.
_POOL, _CONV_ROWS = 4, 3
_DEEPSEEK_V4_ROW = 584


@dataclass
class Share:
    """One rank's part of one layer.

    Attributes:
        whole: The layer's spec at TP 1.
        tile: The rows that its kernel takes for a page.
        replay_start: Where DeepSeek V4.1 computes its windows anew after a prefix hit.
            Their kernels read nothing before it.
    """

    name: str
    spec: Any
    whole: Any
    group: Any
    cache: torch.Tensor
    rank: int
    tp: int
    tile: int
    context: Context
    replay_start: int = 0

    @property
    def salt(self) -> int:
        return zlib.crc32(self.name.encode())

    def forward(self, blocks: list[int], hashes: np.ndarray, computed: int) -> bool:
        """Write the new tokens' KV. Returns whether the earlier KV was right."""
        if not isinstance(self.spec, MambaSpec):
            return _attend(self, np.array(blocks), hashes + self.salt, computed)
        size, last = self.group.block_size, computed - 1
        is_right = True
        if computed:
            page, value, is_read = _state(self, blocks[last // size], hashes[last])
            is_right = np.array_equal(page[is_read], value[is_read])
        self.write_state(blocks[(len(hashes) - 1) // size], hashes[-1])
        return is_right

    def write_state(self, block: int, prefix_hash: int) -> None:
        page, value, _ = _state(self, block, prefix_hash)
        page[:] = value

    def held(self, count: int, total: int) -> np.ndarray:
        """Which `count` of the layer's `total` heads or channels are this rank's."""
        return self.rank * (total // count) // self.tp * count + np.arange(count)


def _bytes(seeds: np.ndarray, width: int) -> np.ndarray:
    """An added axis of `width` bytes for each seed."""
    words = np.arange(-(-width // 4), dtype=np.uint32) * np.uint32(0x01010101 + 2**13)
    mixed = seeds.astype(np.uint32) * np.uint32(0x9E3779B1)
    return (mixed[..., None] + words).view(np.uint8)[..., :width]


def _first_token_read(share: Share, computed: int, is_ring: bool) -> int:
    params = share.group.manager_config.params
    if is_ring:
        # A ring holds the tokens of the pool that is still open.
        return computed - computed % _POOL
    if window := getattr(params, "sliding_window", None):
        floor = share.replay_start if share.group.prefix_replay_tokens else 0
        return max(floor, computed - window + 1)
    return 0


def _planes(share: Share) -> list[np.ndarray]:
    """Views of the bytes of each row, as page, head, tile, row in the tile, byte."""
    spec, pages = share.spec, share.cache.view(torch.uint8).numpy()
    count, heads, rows, width = pages.shape
    is_scaled = spec.kv_quant_mode == KVQuantMode.NONE or width == _DEEPSEEK_V4_ROW
    if spec.dtype != torch.uint8 or not is_scaled:
        return [pages.reshape(count, heads, rows // share.tile, share.tile, width)]
    # A tile holds the values of all its rows, and then their scales.
    tiles = pages.reshape(count, heads, rows // share.tile, -1)
    scale = 8 if width == _DEEPSEEK_V4_ROW else 4
    planes = np.split(tiles, [share.tile * (width - scale)], axis=3)
    return [plane.reshape(*tiles.shape[:3], share.tile, -1) for plane in planes]


def _attend(
    share: Share, blocks: np.ndarray, hashes: np.ndarray, computed: int
) -> bool:
    spec, planes = share.spec, _planes(share)
    _, num_heads, rows_per_page, _ = share.cache.shape
    is_ring = issubclass(share.group.manager_cls, CircularBufferManager)
    heads = share.held(num_heads, share.whole.num_heads) * 7919
    tokens_per_row = int(spec.tokens_per_state)
    bounds = np.cumsum([plane.shape[-1] for plane in planes])

    def rows(start: int, end: int) -> tuple[Any, list[np.ndarray]]:
        """Where the rows that these tokens complete are, and their bytes."""
        numbers = np.arange(start // tokens_per_row, end // tokens_per_row)
        firsts, places = share.context.places(numbers * tokens_per_row)
        block, offset = np.divmod(places // tokens_per_row, spec.num_states)
        slots = blocks[block * (not is_ring)] * spec.num_states + offset
        page, row = np.divmod(slots, rows_per_page)
        values = _bytes(hashes[firsts + tokens_per_row - 1, None] + heads, bounds[-1])
        place = page, slice(None), *np.divmod(row, share.tile)
        return place, np.split(values, bounds[:-1], axis=-1)

    place, expected = rows(_first_token_read(share, computed, is_ring), computed)
    is_right = all(np.array_equal(p[place], e) for p, e in zip(planes, expected))
    kept_from = len(hashes) - spec.block_size if is_ring else 0
    place, values = rows(max(computed, kept_from), len(hashes))
    for plane, value in zip(planes, values):
        plane[place] = value
    return is_right


def _state_places(share: Share) -> list[np.ndarray]:
    """For each state, numbers for where this rank's pieces are in the whole.

    Those of the convolution's rows for draft tokens are negative.
    """
    spec, whole = share.spec, share.whole
    if spec.tp_replicated:
        return [np.arange(np.prod(shape)).reshape(shape) for shape in spec.shapes]
    conv, totals = spec.components["conv"], dict(whole.components["conv"].parts)
    channels = np.concatenate(
        [
            share.held(count, totals[name]) + (index << 20)
            for index, (name, count) in enumerate(conv.parts)
        ]
    )
    window = channels[:, None] * _CONV_ROWS + np.arange(conv.state_len)
    window[:, _CONV_ROWS:] = -1
    # A short convolution has no other state.
    others = zip(spec.shapes[1:], whole.shapes[1:])
    heads = (share.held(own[0], total[0]) + (1 << 28) for own, total in others)
    return [window if conv.dim_first else window.T, *heads]


def _state(share: Share, block: int, prefix_hash: int) -> list[np.ndarray]:
    """The bytes that a block has, those of the state after a prefix, and which of them
    a step reads."""
    spec, seed = share.spec, prefix_hash + share.salt
    values, is_read = [], []
    for places, shape, dtype in zip(_state_places(share), spec.shapes, spec.dtypes):
        width = np.prod(shape) * dtype.itemsize // places.size
        values.append(_bytes(places + seed, width).ravel())
        is_read.append(np.repeat(places.ravel() >= 0, width))
    value = np.concatenate(values)
    page = share.cache[block].flatten().view(torch.uint8).numpy()[: value.size]
    return [page, value, np.concatenate(is_read)]
