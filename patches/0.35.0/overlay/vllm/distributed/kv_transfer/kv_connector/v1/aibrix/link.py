# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An engine process's link to the store, on which every call ends in time."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections import Counter
from multiprocessing.connection import Connection

from msgspec import msgpack

from vllm.logger import init_logger

from . import metrics
from .launch import get_launcher
from .store_client.messages import (
    DISCONNECTED,
    TIMEOUT,
    UNAVAILABLE,
    Reply,
    Request,
    Setup,
)

logger = init_logger(__name__)

_FORK_SECONDS = 30
_EXIT_SECONDS = 1
_MAX_PAUSE_SECONDS = 30
_LOG_SECONDS = 30


class _Client:
    """One client process."""

    def __init__(self, setup: Setup, slots_fd: int | None) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Connection(ours.detach())
        with theirs:
            fds = [theirs.fileno()] + ([] if slots_fd is None else [slots_fd])
            get_launcher(setup.settings).fork(fds)
        self.pid = int(self._receive(_FORK_SECONDS))
        self._channel.send_bytes(msgpack.encode(setup))
        self._exited = False

    def _receive(self, seconds: float) -> bytes:
        if not self._channel.poll(seconds):
            raise TimeoutError
        try:
            return self._channel.recv_bytes()
        except (EOFError, ConnectionError):
            self._exited = True
            raise

    def ask(self, request: Request) -> Reply:
        # If the process is gone, receiving finds out.
        with contextlib.suppress(ConnectionError):
            self._channel.send_bytes(msgpack.encode(request))
        reply: Reply = msgpack.decode(self._receive(request.seconds), type=Reply)
        return reply

    def kill(self) -> None:
        """Afterwards, nothing writes to the slots any more."""
        with contextlib.suppress(OSError, EOFError):
            while self._channel.poll():
                self._receive(0)
            if not self._exited:
                os.kill(self.pid, signal.SIGKILL)
                while True:
                    self._receive(_EXIT_SECONDS)
        self._channel.close()


class StoreLink:
    """Thread-safe. After a timeout, calls fail at once for a while."""

    def __init__(self, setup: Setup, slots_fd: int | None = None) -> None:
        self._setup, self._slots_fd = setup, slots_fd
        self._client: _Client | None = _Client(setup, slots_fd)
        self._lock = threading.Lock()
        self._pause = self._paused_until = 0.0
        self._logged: dict[str, float] = {}
        self._counts: Counter[metrics.Series] = Counter()
        self._counts_lock = threading.Lock()

    def call(self, request: Request) -> Reply:
        with self._lock:
            reused = self._client is not None
            reply = self._try(request)
            # The server may have restarted since the last call.
            if reused and reply.cause == DISCONNECTED:
                reply = self._try(request)
        if reply.cause:
            self.report(reply.cause, reply.message)
        if reply.num_bytes:
            direction = "write" if request.op == "save" else "read"
            with self._counts_lock:
                self._counts[metrics.BYTES, direction] += reply.num_bytes
        return reply

    def _try(self, request: Request) -> Reply:
        if time.monotonic() < self._paused_until:
            return Reply(cause=UNAVAILABLE, message="it is left alone after a timeout")
        try:
            self._client = self._client or _Client(self._setup, self._slots_fd)
            reply = self._client.ask(request)
        except TimeoutError:
            message = f"no answer in {request.seconds:.1f} s"
            reply = Reply(cause=TIMEOUT, message=message)
        except Exception as error:
            reply = Reply(cause=DISCONNECTED, message=f"its client ended: {error!r}")
        if reply.cause in (TIMEOUT, DISCONNECTED):
            self._end_client()
        if reply.cause == TIMEOUT:
            self._pause = min(2 * self._pause or request.seconds, _MAX_PAUSE_SECONDS)
            self._paused_until = time.monotonic() + self._pause
        elif not reply.cause:
            self._pause = 0.0
        return reply

    def _end_client(self) -> None:
        client, self._client = self._client, None
        if client:
            client.kill()

    def report(self, cause: str, message: str) -> None:
        """Counts an error, and logs it unless one like it just was."""
        with self._counts_lock:
            self._counts[metrics.ERRORS, cause] += 1
        if (now := time.monotonic()) >= self._logged.get(cause, now):
            self._logged[cause] = now + _LOG_SECONDS
            logger.warning(
                "KV store error (%s): %s. Requests are computed without it.",
                cause,
                message,
            )

    def take_counts(self) -> Counter[metrics.Series]:
        with self._counts_lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def close(self) -> None:
        """Waits for at most the call in progress."""
        self._paused_until = float("inf")
        with self._lock:
            self._paused_until = float("inf")
            self._end_client()
