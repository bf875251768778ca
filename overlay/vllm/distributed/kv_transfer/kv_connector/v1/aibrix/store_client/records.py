# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The trailer by which each part of format 2 is verified, and bound to its name."""

import struct
from typing import Any

from xxhash import xxh3_128_digest

from .tables import VERSION

# A magic word, the version, and how many leading tokens have no KV.
_FACTS = struct.Struct("<4sIQ")
_MAGIC = b"vKVc"


def trailer(name: bytes, payload: Any, empty_tokens: int = 0) -> bytes:
    facts = _FACTS.pack(_MAGIC, VERSION, empty_tokens)
    return facts + bytes(xxh3_128_digest(name + facts + xxh3_128_digest(payload)))


def check(name: bytes, payload: Any, found: Any) -> int | None:
    """How many leading tokens have no KV, or None if the record is not whole."""
    empty_tokens: int = _FACTS.unpack_from(found)[2]
    return (
        empty_tokens if bytes(found) == trailer(name, payload, empty_tokens) else None
    )
