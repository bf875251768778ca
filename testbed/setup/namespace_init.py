"""The sandbox's first process: raises loopback, runs a command, reaps orphans."""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 0x1


def main(command):
    with socket.socket() as sock:
        fcntl.ioctl(sock, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    # What killed engines leave in shared memory then goes with the sandbox.
    subprocess.call("mount -t tmpfs -o size=90% tmpfs /dev/shm", shell=True)
    try:
        child = os.posix_spawnp(command[0], command, os.environ)
    except OSError as error:
        return f"testbed: error: cannot run {command[0]}: {error.strerror}"
    while True:
        # The command has had the same signal.
        with contextlib.suppress(KeyboardInterrupt):
            pid, status = os.wait()
            if pid == child:
                return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
