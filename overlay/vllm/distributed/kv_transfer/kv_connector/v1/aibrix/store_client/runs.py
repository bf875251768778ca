# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Moves records between a pack's file and a slot, a run of them in each system call."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import records
from .messages import Part
from .objects import TRAILER_BYTES
from .shelf import Memory
from .tables import Table

# A run has up to so much payload, which stays in a core's cache to be hashed.
RUN_BYTES = 1 << 20
# Linux takes 1,024 buffers in a call, and a record may need two.
_RUN_RECORDS = 512


class Run(NamedTuple):
    """Parts whose records follow one another in a pack.

    Attributes:
        bundles: The parts. Heads that are interleaved in a slot are copied together,
            which writes its memory in order.

    """

    pack: str
    offset: int
    size: int
    bundles: list[list[Part]]


def _bundles(parts: Sequence[Part]) -> Iterator[list[Part]]:
    bundle = [parts[0]]
    for part in parts[1:]:
        first, last = bundle[0], bundle[-1]
        step = part.offset - last.offset
        if (
            (part.shape, part.strides) == (first.shape, first.strides)
            and 0 < part.offset - first.offset < first.strides[0]
            and last.offset - first.offset == step * (len(bundle) - 1)
        ):
            bundle.append(part)
        else:
            yield bundle
            bundle = [part]
    yield bundle


def runs_of(table: Table, parts: Sequence[Part]) -> Iterator[Run]:
    """Of those of the parts that the pack has."""
    held = {table.records[p.id].offset: p for p in parts if p.id in table.records}
    while held:
        start = end = min(held)
        run: list[Part] = []
        room = RUN_BYTES
        while end in held and len(run) < _RUN_RECORDS:
            if run and held[end].size > room:
                break
            run.append(part := held.pop(end))
            end, room = end + part.size + TRAILER_BYTES, room - part.size
        yield Run(
            table.id.hex(), len(table.data) + start, end - start, [*_bundles(run)]
        )


def _move_all(move: Any, fd: int, buffers: list[memoryview], offset: int) -> bool:
    """`move` is `preadv` or `pwritev`, which may stop short. False at the end."""
    while buffers:
        if not (count := move(fd, buffers, offset)):
            return False
        offset, done = offset + count, 0
        while done < len(buffers) and count >= len(buffers[done]):
            count -= len(buffers[done])
            done += 1
        buffers = buffers[done:]
        if count:
            buffers[0] = buffers[0][count:]
    return True


class Transfer:
    """A run's buffers. A part that is one piece in the slot moves straight from or to
    there. All else passes through `spare`, which is as long as the run."""

    def __init__(self, memory: Memory, slot: int, run: Run, spare: memoryview) -> None:
        self._offset = run.offset
        self._buffers: list[memoryview] = []
        # For each record: its part's id, its payload and its trailer.
        self._records: list[tuple[bytes, memoryview, memoryview]] = []
        # Arrays of the same bytes, in the slot and in `spare`.
        self._copies: list[tuple[Any, Any]] = []
        for bundle in run.bundles:
            first, view = bundle[0], memory.view(slot, bundle[0])
            size, length = view.size, view.size + TRAILER_BYTES
            if len(bundle) == 1 and view.flags.c_contiguous:
                payload, end = view.data.cast("B"), spare[:TRAILER_BYTES]
                self._buffers += payload, end
                self._records.append((first.id, payload, end))
                spare = spare[TRAILER_BYTES:]
                continue
            mine, spare = spare[: length * len(bundle)], spare[length * len(bundle) :]
            self._buffers.append(mine)
            for at, part in zip(range(0, len(mine), length), bundle):
                end = mine[at + size : at + length]
                self._records.append((part.id, mine[at : at + size], end))
            rows = np.ndarray((len(bundle), length), np.uint8, mine)[:, :size]
            self._copies.append(
                (memory.stacked(slot, bundle), rows.reshape(len(bundle), *first.shape))
            )

    def write(self, fd: int, root: bytes, empty_tokens: int) -> None:
        for in_slot, in_spare in self._copies:
            in_spare[...] = in_slot
        for part_id, payload, end in self._records:
            end[:] = records.trailer(root + part_id, payload, empty_tokens)
        _move_all(os.pwritev, fd, self._buffers, self._offset)

    def read(self, fd: int, root: bytes) -> int | None:
        """How many leading tokens have no KV, or None if a record is not whole."""
        if not _move_all(os.preadv, fd, self._buffers, self._offset):
            return None
        most = 0
        for part_id, payload, end in self._records:
            if (empty := records.check(root + part_id, payload, end)) is None:
                return None
            most = max(most, empty)
        for in_slot, in_spare in self._copies:
            in_slot[...] = in_spare
        return most
