# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Where the units of `block_cuts` lie in a layer's pages."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from vllm.distributed.kv_transfer.layouts.block_cuts import BlockCut, Blocks
from vllm.distributed.kv_transfer.layouts.page_encodings import PageEncoding

# A layer's byte views, by component. Their first dimensions are `[B, H, N]`.
Views = dict[str, torch.Tensor]
# How far each unit of a page lies from the first, in bytes.
UnitOffsets = tuple[int, ...]
# The ids between one page's units and the next's go unused, and ids have 31 bits.
_MAX_SPREAD = 8


def rows_per_unit(most: int, ours: PageEncoding, theirs: PageEncoding) -> int | None:
    """The most rows that divide `most` and can be cut from both pages, if any can."""
    if ours.tile_rows == theirs.tile_rows and most % ours.tile_rows == 0:
        return most
    if ours.planes and ours.planes == theirs.planes:
        return math.gcd(most, ours.tile_rows, theirs.tile_rows)
    return None


def _common_rows(state: Views, other: Views) -> Views:
    """A convolution's state has a row more for each draft token. Until drafts have
    been verified, only the first rows hold anything."""
    return {
        name: view[:, :, : other[name].shape[2]]
        if name.startswith("conv/") and name in other
        else view
        for name, view in state.items()
    }


class Part(NamedTuple):
    """Views of the same bytes of the first unit, here and on the peer."""

    views: Views
    remote_views: Views
    # None if a page is one unit on both sides.
    units: tuple[UnitOffsets, UnitOffsets] | None = None


def pitch(offsets: UnitOffsets, num_bytes: int, page_stride: int) -> int:
    """How many units fit between two pages' starts, if a page's adjoin. Otherwise 0."""
    count, rest = divmod(page_stride, num_bytes)
    adjoin = offsets == tuple(range(0, len(offsets) * num_bytes, num_bytes))
    return count if adjoin and not rest and count <= _MAX_SPREAD * len(offsets) else 0


class PageCut(NamedTuple):
    """How one layer moves. A recurrent state has no `encodings`, and is not cut."""

    blocks: BlockCut
    unit_rows: int = 0
    encodings: tuple[PageEncoding, PageEncoding] | None = None

    def parts(self, views: Views, remote_views: Views) -> Iterator[Part]:
        """Cut both sides' views of a page into parts whose units repeat alike."""
        if self.encodings is None:
            yield Part(
                _common_rows(views, remote_views), _common_rows(remote_views, views)
            )
            return
        ours, theirs = self.encodings
        sides, rows = (views, remote_views), self.unit_rows
        if ours.tile_rows != theirs.tile_rows or rows % ours.tile_rows:
            planes = map(self._planes, self.encodings, sides)
            for (view, offsets), (remote_view, remote_offsets) in zip(*planes):
                yield Part({"": view}, {"": remote_view}, (offsets, remote_offsets))
        elif all(view.shape[2] == rows for side in sides for view in side.values()):
            yield Part(views, remote_views)
        else:
            view, remote_view = views[""], remote_views[""]
            offsets, remote_offsets = (
                tuple(range(0, each.shape[2] * each.stride(2), rows * each.stride(2)))
                for each in (view, remote_view)
            )
            yield Part(
                {"": view[:, :, :rows]},
                {"": remote_view[:, :, :rows]},
                (offsets, remote_offsets),
            )

    def _planes(
        self, encoding: PageEncoding, views: Views
    ) -> Iterator[tuple[torch.Tensor, UnitOffsets]]:
        for plane in encoding.plane_views(views[""]):
            offsets = tuple(
                tile * plane.stride(2) + row * plane.stride(3)
                for tile in range(plane.shape[2])
                for row in range(0, encoding.tile_rows, self.unit_rows)
            )
            yield plane[:, :, 0, : self.unit_rows], offsets

    def zero_unfilled(self, cache: torch.Tensor, local: Blocks) -> None:
        """Zero what a load leaves of its blocks. The scheduler does not, as that
        would race with the load, and stale bytes can be NaN to a kernel."""
        cut, paging = self.blocks, self.blocks.local
        assert self.encodings is not None
        start, stop = cut.filled_rows(local)
        for first, end in (0, start), (stop, len(local.ids) * paging.block_size):
            while first < end:
                index, offset = divmod(first, paging.block_size)
                page = (
                    local.ids[index] * paging.block_size + offset
                ) // paging.page_size
                within = offset % paging.page_size
                # As far as the end of a page, or else of the block's whole pages.
                count = min(end - first, paging.block_size - offset)
                if within or count < paging.page_size:
                    count = min(count, paging.page_size - within)
                    rows = (
                        n * self.unit_rows // cut.unit for n in (within, within + count)
                    )
                    self.encodings[0].zero_rows(cache[page : page + 1], *rows)
                else:
                    count -= count % paging.page_size
                    cache[page : page + count // paging.page_size].zero_()
                first += count
