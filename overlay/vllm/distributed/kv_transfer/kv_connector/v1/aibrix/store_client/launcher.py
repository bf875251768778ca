# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Imports what a back end needs once, then forks a session whenever asked.

So a session that had to be killed is replaced without importing torch again.
"""

import asyncio
import contextlib
import importlib.util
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
    """Answers with `+` and what it can do beyond the least, or `-` and an error."""
    control, features = socket.socket(fileno=control_fd), []
    try:
        import msgspec  # noqa: F401

        from . import session  # noqa: F401

        if backend == "INFINISTORE":
            from . import backends, cluster  # noqa: F401

            features += ["gid_index"] * backends.TAKES_GID_INDEX
        if importlib.util.find_spec("xxhash"):
            from . import chunk_folders, packed_objects  # noqa: F401

            features.append("xxhash")
    except ImportError as error:
        control.send(f"-{error}".encode()[:1000])
        sys.exit(1)
    control.send(f"+{' '.join(features)}".encode())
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
