"""Ray clusters, with pretended GPUs to place workers on."""

import contextlib
import os
import secrets
import subprocess
import tempfile

from testbed.engines.servers import free_port, stop_process_tree, wait_until
from testbed.setup import sandbox


@contextlib.contextmanager
def ray_node(cluster, gpus, logs, tree=None, host=None, env=None, options=()):
    """Adds a node to a cluster. Its workers get the node's tree and variables."""
    log_file = logs / f"ray-{free_port()}.log"
    command = [
        *(host.prefix if host else ()),
        *("ray", "start", "--block", "--disable-usage-stats"),
        f"--node-ip-address={host.ip if host else '127.0.0.1'}",
        *("--num-cpus=2", f"--num-gpus={gpus}", "--object-store-memory=100000000"),
        *(options or [f"--address={cluster['RAY_ADDRESS']}"]),
    ]
    base = sandbox.environment(tree) if tree else os.environ
    env = base | cluster | (host.env if host else {}) | (env or {})
    with log_file.open("w") as log:
        node = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        wait_until(lambda: "--block" in log_file.read_text(), "Ray to start", 180)
        yield
    finally:
        stop_process_tree(node)


@contextlib.contextmanager
def ray_cluster(gpus, logs, tree=None, host=None):
    """Starts a head. Yields the variables with which an engine or a node joins."""
    port = free_port()
    # Ray's socket paths must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as scratch:
        cluster = {
            "RAY_ADDRESS": f"{host.ip if host else '127.0.0.1'}:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": scratch,
        }
        if not host:
            cluster["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # stay on loopback
        options = ["--head", f"--port={port}", "--include-dashboard=false"]
        with ray_node(cluster, gpus, logs, tree, host, options=options):
            yield cluster
