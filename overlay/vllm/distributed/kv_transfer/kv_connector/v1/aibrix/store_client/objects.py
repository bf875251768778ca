# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The names of stored chunks, and the bytes of format 1. Neither may change.

A chunk is the KV of a run of tokens in all layers of one kind. Its root hashes all
that this KV depends on. A part is one layer and KV head of it. In format 1 each part
is an object, named by the root and the part. A marker, written last, says that all
parts are there, so that a lookup is one read however many layers and heads there are.
"""

import hashlib
import json
import struct
from urllib.parse import quote

from blake3 import blake3

FORMAT_VERSION = 1
ROOT_BYTES = 32
MARKER = bytes(8)

# After the payload: a magic word, the version and the number of leading blocks that
# hold no KV; then a checksum of the object's name and all bytes before it.
_FACTS = struct.Struct("<4sIQ")
_MAGIC = b"vKVc"
_CHECKSUM_BYTES = 16
TRAILER_BYTES = _FACTS.size + _CHECKSUM_BYTES


def digest(*facts: object) -> bytes:
    """Hashes JSON values alike in every process."""
    text = json.dumps([FORMAT_VERSION, *facts], sort_keys=True)
    return hashlib.sha256(text.encode()).digest()


def chunk_root(scope: bytes, salt: bytes, block_hash: bytes) -> bytes:
    """`scope` is the digest of the model and its layers, `salt` of the request's."""
    return hashlib.sha256(scope + salt + block_hash).digest()


def part_id(layer: str, part: str) -> bytes:
    return digest(layer, part)[: len(MARKER)]


def folder_name(namespace: str, version: int = FORMAT_VERSION) -> str:
    """The folder on a file system, and the end of each key in InfiniStore."""
    return f"{quote(namespace, safe='', errors='replace')}_vllm{version}"


def _checksum(name: bytes, data: memoryview) -> bytes:
    hasher = blake3(name)
    hasher.update(data[:-_CHECKSUM_BYTES])
    return bytes(hasher.digest(_CHECKSUM_BYTES))


def seal(name: bytes, data: memoryview, empty_blocks: int = 0) -> None:
    """Fills in the trailer of an object."""
    at = len(data) - TRAILER_BYTES
    _FACTS.pack_into(data, at, _MAGIC, FORMAT_VERSION, empty_blocks)
    data[-_CHECKSUM_BYTES:] = _checksum(name, data)


def unseal(name: bytes, data: memoryview) -> int | None:
    """An object's number of leading empty blocks, or None if it is not whole."""
    magic, version, empty_blocks = _FACTS.unpack_from(data, len(data) - TRAILER_BYTES)
    whole = bytes(data[-_CHECKSUM_BYTES:]) == _checksum(name, data)
    return (
        empty_blocks if whole and (magic, version) == (_MAGIC, FORMAT_VERSION) else None
    )
