# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a worker knows about each remote engine, apart from its KV layout."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Address(NamedTuple):
    """Where an engine's side channel is, and the sizes that a request gives it."""

    host: str
    port: int
    tp_size: int
    dcp_size: int = 1
    pp_size: int = 1


@dataclass
class Peer:
    """One remote engine. A peer that we know nothing of has the defaults.

    Attributes:
        attempt: The address of the handshake in progress, if there is one.
        is_querying: Whether that handshake is waiting for the peer, and not in NIXL.
        address: The address at which a handshake last succeeded.
        agents: The names of the NIXL agents that we have loaded.
        notif_only: Whether they were loaded without transfer descriptors.
        capabilities: Its additions to the push protocol. Empty if it lacks any of
            `PUSH_PROTOCOL`.
        seal_key: The key with which it seals its proofs.
        is_broken: Whether a connection to one of the agents has failed.
        worker_ports: By agent, a port that is open for as long as its process lives.

    """

    attempt: Address | None = None
    is_querying: bool = False
    address: Address | None = None
    agents: tuple[str, ...] = ()
    notif_only: bool = False
    capabilities: frozenset[str] = frozenset()
    seal_key: bytes | None = None
    is_broken: bool = False
    worker_ports: dict[str, Address] = field(default_factory=dict)


class Peers:
    """The records, by engine id. Any thread may read them.

    The worker's handshake lock orders the start and the end of a handshake.
    """

    def __init__(self) -> None:
        self._peers: dict[str, Peer] = {}

    def __getitem__(self, engine_id: str) -> Peer:
        """A peer's record. That of an unknown peer is blank, and is not kept."""
        return self._peers.get(engine_id) or Peer()

    def start_handshake(self, engine_id: str, address: Address) -> None:
        self._peers.setdefault(engine_id, Peer()).attempt = address

    def end_handshake(self, engine_id: str) -> None:
        peer = self[engine_id]
        peer.attempt, peer.is_querying = None, False

    def connect(
        self, engine_id: str, address: Address, agents: Iterable[str], notif_only: bool
    ) -> None:
        """Record a handshake that has succeeded."""
        peer = self._peers.setdefault(engine_id, Peer())
        peer.address, peer.agents, peer.notif_only = address, tuple(agents), notif_only

    def forget(self, engine_id: str) -> None:
        """Drop all that we know, as the next engine of this id may be another."""
        self._peers.pop(engine_id, None)

    def broken(self) -> set[str]:
        """The engines to forget once no transfer uses them."""
        return {
            engine_id
            for engine_id, peer in list(self._peers.items())
            if peer.is_broken and peer.attempt is None
        }


def retry_after(
    other: Future[Any], retry: Callable[[], Future[Any] | None], executor: Executor
) -> Future[Any]:
    """Share a handshake that has another address, but not its failure.

    Args:
        other: The handshake in progress. Its address may be what makes it fail.
        retry: Starts ours. It returns None if the engine is connected by then.
        executor: Where to call `retry`.

    Returns:
        The outcome of whichever handshake counts.

    """
    own: Future[Any] = Future()

    def finish(attempt: Future[Any]) -> None:
        try:
            own.set_result(attempt.result())
        except Exception as e:
            own.set_exception(e)

    def try_again() -> None:
        if attempt := retry():
            attempt.add_done_callback(finish)
        else:
            own.set_result(None)

    def on_other_done(attempt: Future[Any]) -> None:
        if attempt.cancelled() or attempt.exception() is None:
            finish(attempt)
        else:
            # Not on this thread, which may hold the lock that retires `attempt`.
            executor.submit(try_again)

    other.add_done_callback(on_other_done)
    return own
