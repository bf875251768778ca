"""Looks at the TCP connections of processes that the testbed has started."""

import contextlib
import ctypes
import os
import socket
import struct
import time

_PIDFD_GETFD = 438
# Where Linux's `tcp_info` counts the bytes that were sent and received.
_BYTES, _INFO_SIZE = 120, 232


@contextlib.contextmanager
def sockets_of(processes):
    """Copies of their connected sockets."""
    system_call = ctypes.CDLL(None, use_errno=True).syscall
    with contextlib.ExitStack() as stack:
        found = []
        for process in processes:
            stack.callback(os.close, handle := os.pidfd_open(process.pid))
            for name in os.listdir(f"/proc/{process.pid}/fd"):
                if (copy := system_call(_PIDFD_GETFD, handle, int(name), 0)) < 0:
                    continue  # It has been closed since.
                try:
                    each = stack.enter_context(socket.socket(fileno=copy))
                except OSError:
                    os.close(copy)
                    continue
                with contextlib.suppress(OSError):
                    if each.proto == socket.IPPROTO_TCP and each.getpeername():
                        found.append(each)
        yield found


def bytes_moved(connection):
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO_SIZE)
    return sum(struct.unpack_from("QQ", info, _BYTES))


def break_busiest_connection(processes, peer):
    """Of their connections to that address, end one and leave the others."""
    with sockets_of(processes) as found:
        before = {s: bytes_moved(s) for s in found if s.getpeername()[0] == peer}
        time.sleep(0.1)
        max(before, key=lambda s: bytes_moved(s) - before[s]).shutdown(socket.SHUT_RDWR)
