"""A reader that dies with a GET outstanding aborts the UCX/TCP process it reads from.

Exit status 1: the server died. 0: it lived. Linux only; uses loopback only.
"""

import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import Connection

os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
import numpy as np
from nixl import nixl_agent

SIZE = 1 << 16  # The reply must take more than one send(): over UCX_TCP_TX_SEG_SIZE.


def serve(pipe: Connection) -> None:
    agent, memory = nixl_agent("server"), np.ones(SIZE, np.uint8)
    agent.register_memory([(memory.ctypes.data, SIZE, 0, "")], "DRAM")
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    time.sleep(60)  # NIXL's progress thread answers reads.


def read(pipe: Connection, server_pid: int) -> None:
    agent, memory = nixl_agent("reader"), np.zeros(SIZE, np.uint8)
    agent.register_memory([(memory.ctypes.data, SIZE, 0, "")], "DRAM")
    metadata, address = pipe.recv()
    server = agent.add_remote_agent(metadata)
    here = agent.get_xfer_descs([(memory.ctypes.data, SIZE, 0)], "DRAM")
    there = agent.get_xfer_descs([(address, SIZE, 0)], "DRAM")
    handle = agent.initialize_xfer("READ", here, there, server)
    agent.transfer(handle)  # The first read only connects.
    while agent.check_xfer_state(handle) == "PROC":
        time.sleep(0.01)
    assert memory.all()
    os.kill(server_pid, signal.SIGSTOP)  # Only to make the race certain.
    time.sleep(0.1)
    agent.transfer(handle)  # This request waits in the server's socket.
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    server_end, reader_end = context.Pipe()
    server = context.Process(target=serve, args=(server_end,), daemon=True)
    server.start()
    assert server.pid is not None
    reader = context.Process(target=read, args=(reader_end, server.pid), daemon=True)
    reader.start()
    reader.join(30)
    os.kill(server.pid, signal.SIGCONT)
    if reader.exitcode != -signal.SIGKILL:
        print("setup failed", file=sys.stderr)
        sys.exit(2)
    server.join(2)
    status = server.exitcode
    print("the server lives" if status is None else f"the server died: {status}")
    sys.exit(status is not None)
