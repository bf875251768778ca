# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which parts lie where in the packs of format 2.

A pack is a run of records, and a record is a part and its trailer. A pack's table
lists the id and the size of each part, in order, and its hash is the pack's id:

    table     vKVp | 2 | 3 | layer 0, head 0 | layer 1, head 0 | layer 2, head 0
    records   payload, trailer | payload, trailer | payload, trailer

Writers pack as their layout dictates. A reader finds its parts by the tables.
"""

import functools
import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .messages import Part
from .objects import MARKER, TRAILER_BYTES

VERSION = 2
# The most that an object holds where only whole objects can be read, unless one
# record is larger. InfiniStore's server sends an object over TCP in pieces of 256 KiB.
# After more than eight it may see the next request too early, and then loops for good.
OBJECT_BYTES = 2 << 20
HEADER = struct.Struct("<4sII")
_MAGIC = b"vKVp"
_ROW = struct.Struct("<8sQ")


class Record(NamedTuple):
    """A part of `size` bytes, so far into the records of a pack."""

    id: bytes
    offset: int
    size: int


class Table(NamedTuple):
    """`size` is that of all the pack's records."""

    id: bytes
    data: bytes
    records: dict[bytes, Record]
    size: int


@functools.lru_cache(4096)
def parse_table(data: bytes) -> Table:
    """Raises ValueError unless the bytes are one whole table."""
    if len(data) != table_bytes(data):
        raise ValueError("a table is cut short")
    records, at = {}, 0
    for part_id, size in _ROW.iter_unpack(data[HEADER.size :]):
        records[part_id] = Record(part_id, at, size)
        at += size + TRAILER_BYTES
    return Table(hashlib.sha256(data).digest()[: len(MARKER)], data, records, at)


def table_bytes(start: bytes) -> int:
    """The length of the table that starts so. Raises ValueError if none does."""
    if len(start) >= HEADER.size:
        magic, version, count = HEADER.unpack_from(start)
        if (magic, version) == (_MAGIC, VERSION):
            return int(HEADER.size + count * _ROW.size)
    raise ValueError("there is no table")


def table_of(parts: Sequence[Part]) -> Table:
    rows = (_ROW.pack(part.id, part.size) for part in parts)
    return parse_table(HEADER.pack(_MAGIC, VERSION, len(parts)) + b"".join(rows))


@functools.lru_cache(64)
def parse_contents(data: bytes) -> list[Table]:
    """A chunk's contents are the tables of all its packs, one after another."""
    tables = []
    while data:
        length = table_bytes(data)
        tables.append(parse_table(data[:length]))
        data = data[length:]
    return tables


def in_objects(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Packs for a store without ranged reads. Each is one head of successive layers,
    so a reader takes more than it needs only at the ends of its stage."""
    strands: dict[tuple[str, int, int], list[Part]] = {}
    for part in parts:
        key = part.strand, part.num_writers, part.writer_index
        strands.setdefault(key, []).append(part)
    for strand in strands.values():
        pack, size = list[Part](), 0
        for part in strand:
            if pack and size + part.size + TRAILER_BYTES > OBJECT_BYTES:
                yield pack
                pack, size = [], 0
            pack.append(part)
            size += part.size + TRAILER_BYTES
        yield pack
