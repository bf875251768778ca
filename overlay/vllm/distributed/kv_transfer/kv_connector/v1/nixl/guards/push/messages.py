# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a push consumer's worker sends to a producer's."""

import hashlib
from typing import Any, Literal, TypedDict

import msgspec

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
    PUSH_REG_NOTIF_PREFIX,
)


class _Required(TypedDict):
    request_id: str
    transfer_id: str
    decode_engine_id: str
    decode_host: str
    decode_port: int
    decode_tp_size: int
    local_block_ids: list[Any]


class Registration(_Required, total=False):
    """Asks for a prefill to be written to some blocks. With `cancel`, takes that back.

    Attributes:
        remote_engine_id: With the other `remote_` fields, the producer.
        decode_pp_size: With `decode_pp_rank` and `decode_tp_rank`, which worker asks.
            A consumer that does not say has one stage, and speaks for all its ranks.
        decode_instance_id: The consumer's process, as its engine id may repeat.
        prefill_request_id: The producer's id for the prefill, if it has replied.
        num_tokens: How many tokens the consumer expects.
        proof: The model and the input that they must come from.
        whole_proof: Its input alone, which shows that only the model differs.
        text_proof: Its input without any media, to find a prefill that had others.
        input_proof: The input alone, from a consumer that sends no `proof`.
        paired_by_request_id: Whether `transfer_id` is made up, not the router's.
        input_id: Finds a prefill of the same input, if the legs share no id.
        may_compute: Whether the consumer can do without the prefill.
        is_aborted: With `cancel`, that the request has ended, and no retry is likely.
        rejected_name: The `request_name` of a request that the front end refused.
        needs_window_backoff: Whether the prefill has to stop a token short.
        registration_timeout: Given by a consumer that repeats its registration for
            as long as it waits.
        cancel: Why the consumer wants no KV. It has all in its cache, or the request
            ended before it could register, or it has given up since, or a worker
            has said that the prefill had another input or other media, has no room
            to start, has expired, or has not arrived.

    """

    remote_engine_id: str
    remote_host: str
    remote_port: int
    remote_tp_size: int
    remote_pp_size: int
    decode_pp_size: int
    decode_pp_rank: int
    decode_tp_rank: int
    decode_instance_id: str
    prefill_request_id: str
    num_tokens: int
    proof: str
    whole_proof: str
    text_proof: str
    input_proof: str
    paired_by_request_id: bool
    input_id: str
    may_compute: bool
    is_aborted: bool
    rejected_name: str
    needs_window_backoff: bool
    registration_timeout: float
    cancel: Literal[
        "cached",
        "aborted",
        "failed",
        "other_input",
        "media",
        "no_room",
        "expired",
        "absent",
    ]


def encode(registration: Registration) -> bytes:
    payload: bytes = msgspec.msgpack.encode(registration)
    return PUSH_REG_NOTIF_PREFIX + payload


def decode(notif: bytes) -> Registration:
    """Raises `ValueError` if a field is missing or of the wrong type."""
    payload = notif.removeprefix(PUSH_REG_NOTIF_PREFIX)
    try:
        registration: Registration = msgspec.msgpack.decode(payload, type=Registration)
    except msgspec.DecodeError as e:
        raise ValueError(str(e)) from None
    return registration


def push_key(registration: Registration) -> str:
    """Names a decode request on a status board. Its id alone may repeat elsewhere."""
    host, port = registration["decode_host"], registration["decode_port"]
    return (
        f"push {host} {port} {registration['request_id']} {registration['transfer_id']}"
    )


def lease_name(transfer_id: str) -> str:
    """Names a prefill in the heartbeats of a decode leg that was sent before the
    prefill's reply. A hash, because heartbeats are separated by commas."""
    data = transfer_id.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16).hexdigest()
