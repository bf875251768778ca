"""A Ray cluster of one node, with pretended GPUs to place workers on."""

import contextlib
import os
import secrets
import subprocess
import tempfile

from tests.testbed import sandbox
from tests.testbed.engines import free_port, stop_process_tree, wait_until


@contextlib.contextmanager
def ray_cluster(gpus, logs, tree=None):
    """Yields the variables with which an engine joins the cluster."""
    port = free_port()
    log_file = logs / f"ray-{port}.log"
    # Ray's socket paths must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as scratch, log_file.open("w") as log:
        env = {
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # stay on loopback
            "RAY_TMPDIR": scratch,
        }
        command = [
            *("ray", "start", "--head", "--block", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", f"--port={port}"),
            *("--num-cpus=1", f"--num-gpus={gpus}", "--include-dashboard=false"),
            "--object-store-memory=100000000",
        ]
        base = sandbox.environment(tree) if tree else os.environ
        head = subprocess.Popen(command, env=base | env, stdout=log, stderr=log)
        try:
            wait_until(lambda: "--block" in log_file.read_text(), "Ray to start", 180)
            yield env
        finally:
            stop_process_tree(head)
