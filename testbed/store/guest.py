"""A Linux guest with a soft-RoCE device, without which InfiniStore does not start.

It is Debian's kernel under qemu's emulation. It sees this machine's files, read-only,
and its only link is to the sandbox.
"""

import itertools
import re
import shlex
import subprocess
from pathlib import Path

from testbed.engines.servers import stop_process_tree, wait_until
from testbed.setup.system import run
from testbed.store.guest_files import ROUTER, boot_files


class Guest:
    """The sandbox and its hosts reach it at `guest_files.ADDRESS`."""

    def __init__(self, logs):
        self.log_file, self._numbers = logs / "guest.log", itertools.count()
        files = boot_files()
        run("ip", "tuntap", "add", "guest", "mode", "tap")
        run("ip", "address", "add", f"{ROUTER}/24", "dev", "guest")
        run("ip", "link", "set", "guest", "up")
        Path("/proc/sys/net/ipv4/conf/guest/forwarding").write_text("1")
        network = "tap,ifname=guest,script=no,downscript=no,model=virtio-net-pci"
        share = "local,path=/,mount_tag=host,readonly=on"
        share += ",security_model=none,multidevs=remap"
        command = [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot"),
            *("-accel", "tcg", "-cpu", "max", "-m", "5G", "-serial", "stdio"),
            *("-kernel", files / "kernel", "-initrd", files / "initrd"),
            *("-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
            *("-nic", network, "-virtfs", share),
        ]
        with self.log_file.open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True
            )
        self._expect("The guest is up", 300)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop_process_tree(self._process)
        run("ip", "link", "delete", "guest")

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def _expect(self, pattern, seconds):
        def is_there():
            assert self._process.poll() is None, f"the guest ended:\n{self.log}"
            return re.search(pattern, self.log)

        wait_until(is_there, f"the guest; see {self.log_file}", seconds)
        return is_there()

    def _tell(self, line, answer, seconds):
        mark = f"answer-{next(self._numbers)}"
        print(line, "echo", mark, answer, file=self._process.stdin, flush=True)
        return int(self._expect(rf"{mark} (\d+)\s", seconds)[1])

    def run(self, *command, seconds=600):
        line = shlex.join(map(str, command)) + " </dev/null;"
        assert self._tell(line, "$?", seconds) == 0, self.log[-3000:]

    def spawn(self, *command):
        """Returns its process id in the guest."""
        return self._tell(shlex.join(map(str, command)) + " </dev/null &", "$!", 60)
