# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the server for a chunk, and keeps connecting to the servers."""

import asyncio
import threading
import time
from concurrent.futures import Future
from typing import Any

from aibrix_kvcache.l2.connectors import ConnectorConfig
from aibrix_kvcache.l2.placement import Placement, PlacementConfig
from aibrix_kvcache.meta_service import MetaServiceConfig
from aibrix_kvcache.meta_service.redis_meta_service import RedisMetaService

from .backends import Server, open_server, server_name
from .messages import UNAVAILABLE, Setup, StoreError
from .settings import PREFIX

_RETRY_SECONDS = 1
_REDIS_OPTIONS = "socket_timeout=5&socket_connect_timeout=5"

Address = tuple[str, int]


def _address(member: Any) -> Address:
    return str(member.meta["addr"]), int(member.meta["port"])


def _close(attempt: Future[Server]) -> None:
    if not attempt.exception():
        attempt.result().close()


class Cluster:
    """All objects of a chunk go to one server, and so come and go with its marker."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._settings = setup, setup.settings
        self._lock = threading.Lock()
        self._attempts: dict[Address, tuple[float, Future[Server]]] = {}
        self._placement: Any = None
        self._problems: dict[Address, str] = {}
        self._members = {(self._settings.host, self._settings.port)}
        self._redis_problem = "Redis has not answered yet"
        self._asked_redis = threading.Event()
        if self._settings.meta_url:
            threading.Thread(target=self._follow_redis, daemon=True).start()
        else:
            self._connect_all()

    async def holder(self, root: bytes, deadline: float, avoid: list[str]) -> Server:
        """The server for a chunk. Waits until the deadline for a first connection."""
        address = self._settings.host, self._settings.port
        if self._settings.meta_url:
            self._asked_redis.wait(max(0, deadline - time.monotonic()))
            if (placement := self._placement) is None:
                raise StoreError(UNAVAILABLE, self._redis_problem)
            address = _address(placement.select(root).get())
        if (name := server_name(*address)) in avoid:
            raise StoreError(UNAVAILABLE, f"{name} is left alone after a timeout")
        attempt = self._connect(address)
        # One that has failed before must not hold up the lookups on the others.
        while not (attempt.done() or address in self._problems):
            if time.monotonic() > deadline:
                self._problems.setdefault(address, "still connecting")
            await asyncio.sleep(0.002)
        if attempt.done() and not attempt.exception():
            return attempt.result()
        raise StoreError(UNAVAILABLE, f"cannot open {name}: {self._problems[address]}")

    def drop_former_members(self) -> None:
        """Call this only between requests."""
        with self._lock:
            former = self._attempts.keys() - self._members
            attempts = [self._attempts.pop(address)[1] for address in former]
        for attempt in attempts:
            attempt.add_done_callback(_close)

    def _connect_all(self) -> None:
        for address in self._members:
            self._connect(address)

    def _connect(self, address: Address) -> Future[Server]:
        with self._lock:
            since, attempt = self._attempts.get(address, (0.0, None))
            if attempt is None or (
                attempt.done()
                and attempt.exception()
                and time.monotonic() > since + _RETRY_SECONDS
            ):
                attempt = Future()
                self._attempts[address] = time.monotonic(), attempt
                threading.Thread(
                    target=self._open, args=(address, attempt), daemon=True
                ).start()
            return attempt

    def _open(self, address: Address, attempt: Future[Server]) -> None:
        try:
            attempt.set_result(open_server(self._setup, *address))
        except Exception as error:
            self._problems[address] = str(error) or repr(error)
            attempt.set_exception(error)

    def _follow_redis(self) -> None:
        """While Redis fails, the last list of servers stays in use."""
        known = None
        while True:
            try:
                if (listing := self._read_listing()) != known:
                    self._place(listing)
                    known = listing
                pause = self._settings.refresh_seconds
            except Exception as error:
                self._redis_problem = f"no list of servers from Redis: {error}"
                pause = _RETRY_SECONDS
            self._asked_redis.set()
            time.sleep(pause)

    def _read_listing(self) -> str:
        url, key = self._settings.meta_url, self._settings.meta_key
        url += ("&" if "?" in url else "?") + _REDIS_OPTIONS
        service = RedisMetaService(MetaServiceConfig(url, key))
        try:
            if (status := service.open()).is_ok():
                # AIBrix raises an AttributeError for a missing key.
                if not service.client.exists(key):
                    raise LookupError(
                        f"it has no key {key!r} yet. If that lasts, check "
                        f"{PREFIX}META_SERVICE_CLUSTER_META_KEY"
                    )
                status = service.get_cluster_metadata()
            if not status.is_ok():
                raise OSError(status.value)
            return str(status.value)
        finally:
            service.close()

    def _place(self, listing: str) -> None:
        # AIBrix's placement only chooses here. Its own connections need a GPU, and
        # are never made again once lost, so it is given its in-memory back end.
        unused = ConnectorConfig("MOCK", "", "", None)
        placement = Placement.create(PlacementConfig(self._settings.placement, unused))
        if not (status := placement.construct_cluster(listing)).is_ok():
            raise ValueError(status.value)
        if not placement.total_slots:
            raise ValueError("no server has a slot")
        self._members = set(map(_address, placement.members))
        self._placement = placement
        self._connect_all()
