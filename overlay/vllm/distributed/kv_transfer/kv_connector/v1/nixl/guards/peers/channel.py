# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Answers the side channel's queries, and explains why a peer did not answer."""

import ipaddress
import socket
from collections.abc import Mapping, Sequence

import msgspec

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import GET_META_MSG

# How ZeroMQ opens a connection. A proxy may wait for such bytes, or for a whole line.
_GREETING = b"\xff\0\0\0\0\0\0\0\n\x7f"
# A port that accepts nothing drops attempts once its backlog is full, and TCP repeats
# one only after a second. By then a deleted pod's address may have gone too. So a probe
# gives up sooner, and its caller tries again.
_PROBE_CONNECT_TIMEOUT_S = 0.2


class PeerGoneError(RuntimeError):
    """The engine that we look for is not at its address: none is, or another."""


def find_handshake(
    frames: Sequence[bytes], handshakes: Mapping[tuple[int, int], bytes]
) -> bytes:
    """Return the handshake payload that a query asks for.

    Raises:
        ValueError: If the query is malformed or names no rank of this engine.

    """
    try:
        _, query = frames
        kind, pp_rank, tp_rank = msgspec.msgpack.decode(
            query, type=tuple[bytes, int, int]
        )
    except (ValueError, msgspec.DecodeError) as e:
        raise ValueError(f"the query is malformed ({e})") from None
    if kind != GET_META_MSG:
        raise ValueError("the query is of an unknown kind")
    if (pp_rank, tp_rank) not in handshakes:
        last_pp, last_tp = max(handshakes, default=(-1, -1))
        raise ValueError(
            f"there is no PP rank {pp_rank}, TP rank {tp_rank} in an engine with "
            f"pp_size {last_pp + 1} and tp_size {last_tp + 1}"
        )
    return handshakes[pp_rank, tp_rank]


def loopback_hint(host: str) -> str:
    """What to tell the operator if `host` cannot be reached from another machine."""
    try:
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified
    except ValueError:
        is_local = host == "localhost"
    if not is_local:
        return ""
    return (
        f" The engine advertises {host!r}, which only its own machine can reach. To "
        "serve other machines, set VLLM_NIXL_SIDE_CHANNEL_HOST on it to its address."
    )


def explain_refusal(host: str, port: int, reply: bytes) -> PeerGoneError:
    """The error for a side channel that has answered with a refusal."""
    return PeerGoneError(
        f"{host}:{port} refused the NIXL handshake: "
        f"{reply[:200].decode(errors='replace')}. Make the proxy forward "
        "kv_transfer_params unchanged." + loopback_hint(host)
    )


def connection_error(host: str, port: int, timeout: float = 1) -> OSError | None:
    """Why a TCP connection cannot be made, or None if it can."""
    try:
        socket.create_connection((host, port), timeout).close()
    except OSError as e:
        return e
    return None


def is_port_closed(host: str, port: int) -> bool:
    """Whether the host itself says that nothing listens there."""
    error = connection_error(host, port, _PROBE_CONNECT_TIMEOUT_S)
    return isinstance(error, ConnectionRefusedError)


def is_port_unserved(host: str, port: int, timeout: float = 1) -> bool:
    """Whether it is closed, or hangs up without a word.

    A service mesh's proxy accepts every connection, and hangs up if it cannot pass it
    on. That alone does not show a process to be gone, as it may only be cut off.
    """
    try:
        connection = socket.create_connection((host, port), _PROBE_CONNECT_TIMEOUT_S)
        with connection:
            connection.settimeout(timeout)
            connection.sendall(_GREETING)
            return not connection.recv(1)
    except OSError as e:
        return isinstance(e, ConnectionError)


def explain_silence(host: str, port: int) -> RuntimeError:
    """The error for a side channel that has not answered in time."""
    e = connection_error(host, port)
    if isinstance(e, ConnectionRefusedError):
        return PeerGoneError(
            f"Nothing listens on the NIXL side channel {host}:{port}."
            + loopback_hint(host)
        )
    if e is not None:
        return RuntimeError(f"Cannot reach the NIXL side channel {host}:{port}: {e}.")
    return RuntimeError(f"The NIXL side channel {host}:{port} does not answer.")
