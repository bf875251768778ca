# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An engine process's link to the store, on which every call ends in time."""

import contextlib
import os
import signal
import socket
import threading
import time
from dataclasses import replace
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
# The client keeps the time itself, so that it can say which server was late.
_ANSWER_SECONDS = 0.25
# Stands for all servers, when the client itself has not answered.
_ALL = ""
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
        answer = self._receive(request.seconds + _ANSWER_SECONDS)
        reply: Reply = msgpack.decode(answer, type=Reply)
        return reply

    def kill(self) -> None:
        """Waits for a while. A process in a read of a hung disk may outlast that."""
        if not self.has_exited():
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)
            self.has_exited(_EXIT_SECONDS)

    def has_exited(self, seconds: float = 0) -> bool:
        """Once it has, nothing of it writes to the slots any more."""
        with contextlib.suppress(OSError, EOFError):
            while not self._exited:
                self._receive(seconds)
        return self._exited


class StoreLink:
    """Thread-safe. After a timeout, calls to that server fail at once for a while."""

    def __init__(
        self, setup: Setup, tally: metrics.Tally, slots_fd: int | None = None
    ) -> None:
        self._setup, self._tally, self._slots_fd = setup, tally, slots_fd
        self._client: _Client | None = _Client(setup, slots_fd)
        self._lock = threading.Lock()
        self._is_closed = False
        # By server: how long its last pause was, and when that ends.
        self._pauses: dict[str, tuple[float, float]] = {}
        # By slot, a killed client whose read may yet land there.
        self._dying: dict[int, _Client] = {}
        self._logged: dict[str, float] = {}

    def call(self, request: Request) -> Reply:
        with self._lock:
            reused = self._client is not None
            reply = self._try(request)
            # The server may have restarted since the last call.
            if reused and reply.cause == DISCONNECTED and not reply.stuck:
                reply = self._try(request)
        if reply.cause:
            self.report(reply.cause, reply.message)
        direction = "write" if request.op == "save" else "read"
        self._tally.add(metrics.BYTES, direction, count=reply.num_bytes)
        return reply

    def _try(self, request: Request) -> Reply:
        now = time.monotonic()
        avoid = [name for name, (_, end) in self._pauses.items() if now < end]
        if self._is_closed or _ALL in avoid:
            return Reply(cause=UNAVAILABLE, message="it is left alone after a timeout")
        try:
            self._client = self._client or _Client(self._setup, self._slots_fd)
            reply = self._client.ask(replace(request, avoid=avoid))
        except TimeoutError:
            message = f"no answer in {request.seconds:.1f} s"
            reply = Reply(cause=TIMEOUT, message=message, stuck=[_ALL])
        except Exception as error:
            reply = Reply(cause=DISCONNECTED, message=f"its client ended: {error!r}")
        if (reply.stuck or reply.cause == DISCONNECTED) and (client := self._client):
            self._client = None
            client.kill()
            if request.op == "fetch" and not client.has_exited():
                self._dying[request.slot] = client
                reply.stuck = reply.stuck or [_ALL]
        for name in set(reply.stuck):
            last, end = self._pauses.get(name, (0, 0))
            is_again = now < end + _MAX_PAUSE_SECONDS
            pause = min(2 * last * is_again or request.seconds, _MAX_PAUSE_SECONDS)
            self._pauses[name] = pause, time.monotonic() + pause
        return reply

    def may_write_to(self, slot: int) -> bool:
        """Whether a call that has failed may still change a slot."""
        if (client := self._dying.get(slot)) and client.has_exited():
            del self._dying[slot]
        return slot in self._dying

    def report(self, cause: str, message: str) -> None:
        """Counts an error, and logs it unless one like it just was."""
        self._tally.add(metrics.ERRORS, cause)
        if (now := time.monotonic()) >= self._logged.get(cause, now):
            self._logged[cause] = now + _LOG_SECONDS
            logger.warning(
                "KV store error (%s): %s. Requests are computed without it.",
                cause,
                message,
            )

    def close(self) -> None:
        """Waits for at most the call in progress."""
        self._is_closed = True
        with self._lock:
            client, self._client = self._client, None
        if client:
            client.kill()
