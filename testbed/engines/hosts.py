"""Hosts in network namespaces of their own, with the sandbox as their router."""

import contextlib
import itertools
import os
import subprocess
from pathlib import Path

import pytest

from testbed.engines.servers import stop_process_tree

_numbers = itertools.count(1)
# A host of its own name and shared memory, or vLLM takes two for one machine.
_SET_UP = 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && echo && exec sleep 1d'
_LONGEST_RETRY = Path("/proc/sys/net/ipv4/tcp_rto_max_ms")  # Only in recent kernels.


def _run(*command):
    subprocess.run([str(word) for word in command], check=True)


def _need_isolation():
    if not os.environ.get("STAGEWISE_TESTBED_ISOLATED"):
        pytest.skip("several hosts need a network namespace")


@contextlib.contextmanager
def pod_address():
    """A further address of the sandbox. Yields it, and a function that removes it."""
    _need_isolation()
    address = f"10.99.0.{next(_numbers)}"
    with contextlib.ExitStack() as stack:
        _run("ip", "address", "add", f"{address}/32", "dev", "lo")
        stack.callback(_run, "ip", "address", "del", f"{address}/32", "dev", "lo")
        yield address, stack.close


class Host:
    """A host whose link can be slowed, and cut off from other hosts.

    Attributes:
        prefix: Put before a command, runs it on the host.
        env: What vLLM needs to know there.
        router: An address of the sandbox, which all hosts can reach.
    """

    def __init__(self, name):
        _need_isolation()
        number = next(_numbers)
        self.name, self._link = name, f"host{number}"
        router, self.ip = f"10.77.{number}.1", f"10.77.{number}.2"
        self.router = router
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", _SET_UP, name],
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "cannot create a host"
        pid = self._holder.pid
        self.prefix = ["nsenter", f"-t{pid}", "--net", "--uts", "--mount", "--wd=."]
        peer = ("peer", "name", "eth0", "netns", pid)
        _run("ip", "link", "add", self._link, "type", "veth", *peer)
        _run("ip", "address", "add", f"{router}/24", "dev", self._link)
        _run("ip", "link", "set", self._link, "up")
        _run(*self.prefix, "ip", "address", "add", f"{self.ip}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            _run(*self.prefix, "ip", "link", "set", link, "up")
        _run(*self.prefix, "ip", "route", "add", "default", "via", router)
        # Small buffers, so that a transfer cannot outlive its process in the kernel.
        limits = "echo 4096 65536 262144 > /proc/sys/net/ipv4/tcp_wmem"
        _run(*self.prefix, "sh", "-c", limits)
        # TCP doubles its wait at each loss, so a cut would long outlast its repair.
        if _LONGEST_RETRY.exists():
            _run(*self.prefix, "sh", "-c", f"echo 2000 > {_LONGEST_RETRY}")
        self.connect()
        self.env = {
            "GLOO_SOCKET_IFNAME": "eth0",
            "UCX_NET_DEVICES": "eth0",
            "VLLM_HOST_IP": self.ip,
            "VLLM_NIXL_SIDE_CHANNEL_HOST": self.ip,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop_process_tree(self._holder)
        with contextlib.suppress(OSError):
            self._holder.stdout.close()

    def hide(self, folder):
        """Give this host an empty folder of its own at that path."""
        _run(*self.prefix, "mount", "-t", "tmpfs", "tmpfs", folder)

    def throttle(self, megabits):
        """Limit what this host sends in a second."""
        shape = ("tbf", "rate", f"{megabits}mbit", "burst", "128k", "limit", "16m")
        _run(*self.prefix, "tc", "qdisc", "replace", "dev", "eth0", "root", *shape)

    def connect(self, connected=True):
        """Pass on what this host sends to others, or lose it without a word."""
        setting = Path(f"/proc/sys/net/ipv4/conf/{self._link}/forwarding")
        setting.write_text(str(int(connected)))

    @contextlib.contextmanager
    def deleted(self):
        """Meanwhile nothing has this host's address, as after its pod is deleted."""
        address = f"{self.ip}/24", "dev", "eth0"
        _run(*self.prefix, "ip", "address", "del", *address)
        yield
        _run(*self.prefix, "ip", "address", "add", *address)
        _run(*self.prefix, "ip", "route", "add", "default", "via", self.router)

    @property
    def bytes_sent(self):
        lines = Path("/proc/net/dev").read_text().splitlines()
        (line,) = (line for line in lines if line.strip().startswith(f"{self._link}:"))
        return int(line.partition(":")[2].split()[0])
