# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps NIXL's LIBFABRIC backend from waiting for ever.

Where UCX reports an error, that backend in NIXL 1.5 does this:

- It retries a post to a dead peer for ever, and that stops all other transfers too.
  Posting from another thread would not help, because the call holds the agent's lock.
- If a live peer is removed and added again, each post to it blocks for 60 s and fails.
- It has slots for 255 peers, and never reuses one.
- It frees a handle that is still in flight, which its callbacks then use.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.logger import init_logger
from vllm.utils.network_utils import make_zmq_path

logger = init_logger(__name__)

MAX_PEERS = 255


class LibfabricAgent:
    """Stands in front of a NIXL agent. Thread-safe.

    It keeps a TCP connection to each peer's side channel, which the kernel resets when
    that engine dies. After that, a post to the peer fails before it reaches NIXL.
    """

    def __init__(
        self, agent: Any, stuck_after: int = timing.LIBFABRIC_STUCK_AFTER_S
    ) -> None:
        self._agent, self._stuck_after = agent, stuck_after
        self._lock = threading.Lock()
        self._context = zmq.Context()
        self._links: dict[str, zmq.Socket] = {}
        self._added: set[str] = set()
        # The peer of each list of descriptors, and of each transfer.
        self._peers: dict[Any, str] = {}
        self._in_flight: set[Any] = set()
        # By thread: the call that it is in, and an object that stands for that call.
        self._calls: dict[int, tuple[str, object]] = {}
        threading.Thread(target=self._watch, name="nixl-watchdog", daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._agent, name)
        return functools.partial(self._call, name) if callable(value) else value

    def link(self, peer: str, host: str, port: int) -> None:
        """Call this after `add_remote_agent`, with the peer's side channel."""
        link = self._context.socket(zmq.DEALER)
        # It can be written to only while its first connection lasts.
        link.immediate, link.reconnect_ivl, link.linger, link.ipv6 = 1, -1, 0, 1
        link.connect(make_zmq_path("tcp", host, port))
        link.poll(timing.LIBFABRIC_CONNECT_S * 1000, zmq.POLLOUT)
        self._replace_link(peer, link)

    def add_remote_agent(self, metadata: bytes) -> str:
        try:
            name: str = self._call("add_remote_agent", metadata)
        except Exception as e:
            if len(self._added) < MAX_PEERS:
                raise
            raise RuntimeError(
                f"NIXL's LIBFABRIC backend has met {MAX_PEERS} other workers, which is "
                "its limit for the life of a process. Restart this engine."
            ) from e
        self._added.add(name)
        return name

    def remove_remote_agent(self, peer: str) -> None:
        """NIXL keeps it, so that it can be added again, and then takes no slot."""
        self._replace_link(peer, None)

    def prep_xfer_dlist(self, peer: str, *args: Any, **options: Any) -> Any:
        return self._made_for(peer, "prep_xfer_dlist", peer, *args, **options)

    def make_prepped_xfer(self, *args: Any, **options: Any) -> Any:
        peer = self._peers[args[3]]
        return self._made_for(peer, "make_prepped_xfer", *args, **options)

    def initialize_xfer(self, *args: Any, **options: Any) -> Any:
        return self._made_for(args[3], "initialize_xfer", *args, **options)

    def transfer(self, handle: Any) -> str:
        self._require_link(self._peers[handle])
        return self._state_of(handle, "transfer")

    def check_xfer_state(self, handle: Any) -> str:
        return self._state_of(handle, "check_xfer_state")

    def send_notif(self, peer: str, notif_msg: bytes) -> None:
        self._require_link(peer)
        self._call("send_notif", peer, notif_msg=notif_msg)

    def release_xfer_handle(self, handle: Any) -> None:
        """One that is in flight is kept for good."""
        self._peers.pop(handle, None)
        if handle not in self._in_flight:
            self._call("release_xfer_handle", handle)

    def release_dlist_handle(self, handle: Any) -> None:
        self._peers.pop(handle, None)
        self._call("release_dlist_handle", handle)

    def _made_for(self, peer: str, method: str, *args: Any, **options: Any) -> Any:
        handle = self._call(method, *args, **options)
        self._peers[handle] = peer
        return handle

    def _state_of(self, handle: Any, method: str) -> str:
        self._in_flight.discard(handle)
        state: str = self._call(method, handle)
        if state == "PROC":
            self._in_flight.add(handle)
        return state

    def _replace_link(self, peer: str, link: zmq.Socket | None) -> None:
        with self._lock:
            if (old := self._links.pop(peer, None)) is not None:
                old.close()
            if link is not None:
                self._links[peer] = link

    def _require_link(self, peer: str) -> None:
        with self._lock:
            link = self._links.get(peer)
            if link is None or not link.poll(0, zmq.POLLOUT):
                raise ConnectionError("The connection to the peer's engine has closed.")

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        call: Callable[..., Any] = getattr(self._agent, method)
        thread = threading.get_ident()
        self._calls[thread] = method, object()
        try:
            return call(*args, **options)
        finally:
            del self._calls[thread]

    def _watch(self) -> None:
        """End the process if a call never returns, as when a peer's host vanishes.
        It counts its own turns, so that a freeze of this process does not count."""
        ages: dict[tuple[str, object], int] = {}
        while max(ages.values(), default=0) <= self._stuck_after:
            time.sleep(1)
            ages = {call: ages.get(call, 0) + 1 for call in list(self._calls.values())}
        logger.critical(
            "NIXL's LIBFABRIC backend has not returned from %s for %d s, and so no KV "
            "can move. It waits for a peer that has died or frozen. Ending this "
            "worker, so that the engine can be restarted.",
            max(ages, key=ages.__getitem__)[0],
            self._stuck_after,
        )
        os._exit(1)
