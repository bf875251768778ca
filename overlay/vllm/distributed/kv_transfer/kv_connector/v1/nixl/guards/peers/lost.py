# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds out what became of a push producer whose connection has broken."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.channel import (
    PeerGoneError,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.records import (
    Address,
)

# Finds out, on another thread, whether an address's port is closed.
Probe = Callable[[Address], Future[bool]]
# Starts a handshake, or returns None if the engine is connected.
Connect = Callable[[str, Address], Future[Any] | None]


@dataclass
class LostPeer:
    """One search for a producer. It ends when the producer is back, or is gone.

    A deleted pod's port is closed for only a moment before its address goes too, and
    then nothing shows that it is dead. So the port is probed at once and often, apart
    from the handshakes, which take seconds to fail.

    Attributes:
        is_gone: Whether the producer has left its address.
        is_back: Whether a handshake at that address has succeeded.

    """

    engine_id: str
    address: Address
    broke_at: float
    is_gone: bool = False
    is_back: bool = False
    _probe: Future[bool] | None = None
    _handshake: Future[Any] | None = None
    _next_probe: float = 0.0
    _next_handshake: float = 0.0

    def search(self, now: float, probe: Probe, connect: Connect | None) -> None:
        """Take the next step. `connect` is None while the old connection is in use."""
        next_try = now + min(
            (now - self.broke_at) * timing.SEARCH_BACKOFF, timing.LONGEST_SEARCH_WAIT_S
        )
        if self._probe is not None and self._probe.done():
            self.is_gone |= self._probe.result()
            self._probe, self._next_probe = None, next_try
        if self._handshake is not None and self._handshake.done():
            error = self._handshake.exception()
            self.is_gone |= isinstance(error, PeerGoneError)
            self.is_back |= error is None
            self._handshake, self._next_handshake = None, next_try
        if self.is_gone or self.is_back:
            return
        if self._probe is None and now >= self._next_probe:
            self._probe = probe(self.address)
        if connect and self._handshake is None and now >= self._next_handshake:
            self._handshake = connect(self.engine_id, self.address)
            self.is_back = self._handshake is None
