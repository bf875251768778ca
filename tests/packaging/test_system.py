"""`make test` stops at once on a machine that lacks a tool, and names the cure."""

import shutil
import subprocess

from testbed.setup.cache import CHECKOUT


def test_a_missing_program(tmp_path):
    for name in ("bash", "cut", "git", "ls", "make", "sort", "tail", "unshare"):
        (tmp_path / name).symlink_to(shutil.which(name))
    command = ["make", "-C", CHECKOUT, "test"]
    # Without the flags of the make that runs this test, such as --keep-going.
    env = {"PATH": str(tmp_path)}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode and "sudo apt-get install g++ iproute2\n" in result.stderr
    assert "ruff" not in result.stdout
