# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks the `kv_transfer_params` that point a request at another engine's KV.

They come from a proxy, or from any client, and then steer sockets and raw memory
transfers inside the engine.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

_TEXTS = ("remote_engine_id", "remote_request_id", "remote_host")
_MAX_TEXT_BYTES = 1 << 16
_INTEGERS = {
    "remote_port": range(1, 1 << 16),
    "tp_size": range(1, 1 << 12),
    "pp_size": range(1, 1 << 12),
    "dcp_size": range(1, 1 << 12),
    "remote_num_tokens": range(1 << 31),
    "remote_registration_generation": range(1 << 31),
    "remote_lease_extension": range(1 << 31),
    "remote_checksum": range(1 << 32),
}
# Not the address, which a router may rewrite.
_CHECKSUMMED = (
    "remote_engine_id",
    "remote_request_id",
    "remote_block_ids",
    "remote_num_tokens",
    "remote_registration_generation",
)


def naming_fields(params: Mapping[str, Any]) -> bytes:
    """The fields that say which blocks to read."""
    return json.dumps([params.get(name) for name in _CHECKSUMMED]).encode()


def checksum(params: Mapping[str, Any]) -> int:
    """What a producer gives as `remote_checksum`, to reveal accidental changes."""
    return zlib.crc32(naming_fields(params))


def clean_params(params: Mapping[str, Any], needs_blocks: bool) -> dict[str, Any]:
    """Return the parameters with integers as `int`, and without null fields.

    Args:
        params: A request's `kv_transfer_params`.
        needs_blocks: Whether they must list the remote blocks, as for a read.

    Raises:
        ValueError: If a field is missing, of the wrong type or out of range.

    """
    clean: dict[str, Any] = {
        name: _whole(value) for name, value in params.items() if value is not None
    }
    if clean.get("do_remote_prefill") and clean.get("do_remote_decode"):
        raise ValueError("do_remote_prefill and do_remote_decode are both set")
    for name in (*_TEXTS, "remote_port"):
        if name not in clean:
            raise ValueError(f"{name} is missing")
    for name in _TEXTS:
        text = clean[name]
        if not isinstance(text, str) or not 0 < len(text.encode()) <= _MAX_TEXT_BYTES:
            raise ValueError(f"{name} must be text of 1 to {_MAX_TEXT_BYTES} bytes")
    for name, allowed in _INTEGERS.items():
        value = clean.get(name, allowed[0])
        if type(value) is not int or value not in allowed:
            raise ValueError(
                f"{name} must be an integer from {allowed[0]} to {allowed[-1]}"
            )
    expiry = clean.get("remote_blocks_expiry_time", 0)
    if type(expiry) not in (int, float) or not abs(expiry) < 1 << 53:
        raise ValueError("remote_blocks_expiry_time must be a finite number")

    groups = clean.get("remote_block_ids", [])
    if not isinstance(groups, (list, tuple)) or (needs_blocks and not groups):
        raise ValueError("remote_block_ids must list the blocks of each cache group")
    if groups:
        clean["remote_block_ids"] = [
            [_whole(i) for i in ids] if isinstance(ids, (list, tuple)) else ids
            for ids in groups
        ]
    if "remote_checksum" in clean and clean["remote_checksum"] != checksum(clean):
        raise ValueError(f"one of {', '.join(_CHECKSUMMED)} has changed on the way")
    return clean


def cut_to_prompt(
    params: dict[str, Any], num_tokens: int, block_size: int, can_cut: bool
) -> None:
    """Drop remote blocks beyond the prompt, as lists are paired from their ends.

    Args:
        params: From `clean_params`. Changed in place.
        num_tokens: The length of the prompt.
        block_size: The local block size.
        can_cut: Whether the lists are read, and each starts at the first token.

    Raises:
        ValueError: If there are such blocks, and they cannot be dropped.

    """
    offered = math.ceil(params.get("remote_num_tokens", 0) / block_size)
    wanted = math.ceil(num_tokens / block_size)
    if offered <= wanted:
        return
    groups = params.get("remote_block_ids", ())
    if not can_cut or any(len(ids) != offered for ids in groups):
        raise ValueError("remote_num_tokens exceeds the length of the prompt")
    params["remote_block_ids"] = [ids[:wanted] for ids in groups]
    params["remote_num_tokens"] = num_tokens


def params_without_peer() -> dict[str, Any]:
    """For a load that the workers are only to fail."""
    return {
        "do_remote_prefill": True,
        "remote_block_ids": [[]],
        **dict.fromkeys((*_TEXTS, "remote_port")),
    }


def _whole(value: object) -> object:
    """Protobuf transports turn every number into a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
