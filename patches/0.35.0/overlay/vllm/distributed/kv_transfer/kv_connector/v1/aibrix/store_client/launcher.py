# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Imports AIBrix once, then forks a session for each request to do so.

So a session that had to be killed is replaced without importing torch again.
"""

import asyncio
import contextlib
import logging
import mmap
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection


def _serve(channel_fd: int, slots_fd: int | None = None) -> None:
    from msgspec import msgpack

    from .messages import Request, Setup
    from .session import Session

    channel = Connection(channel_fd)
    channel.send_bytes(str(os.getpid()).encode())
    setup = msgpack.decode(channel.recv_bytes(), type=Setup)
    session = Session(setup, None if slots_fd is None else mmap.mmap(slots_fd, 0))
    loop = asyncio.new_event_loop()
    while True:
        request = msgpack.decode(channel.recv_bytes(), type=Request)
        reply = loop.run_until_complete(session.serve(request))
        channel.send_bytes(msgpack.encode(reply))


def main(control_fd: int, backend: str) -> None:
    """Answers with a line: `+` and whether GID indexes work, or `-` and an error."""
    control = socket.socket(fileno=control_fd)
    try:
        from . import backends, session  # noqa: F401

        takes_gid_index = backends.import_backend(backend)
    except ImportError as error:
        control.send(f"-{error}".encode()[:1000])
        sys.exit(1)
    control.send(f"+{takes_gid_index:d}".encode())
    # AIBrix logs each object that fails. The engine logs what the sessions tell it.
    logging.disable(logging.ERROR)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while fds := socket.recv_fds(control, 1, 2)[1]:
        if not os.fork():
            try:
                control.close()
                with contextlib.suppress(EOFError, ConnectionError):
                    _serve(*fds)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)
    # The engine is gone. A session that hangs would never notice.
    os.killpg(0, signal.SIGKILL)
