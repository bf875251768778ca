"""Real InfiniStore servers, and the Redis that lists them."""

import contextlib
import json
import os
import subprocess

import pytest
import redis
import requests

from testbed.engines.servers import free_port, stop_process_tree, wait_until
from testbed.store import guest, guest_files
from testbed.store import objects as store
from testbed.store.guest_files import ADDRESS

CLUSTER_KEY = "kvcache_nodes"
# InfiniStore 0.2.35, the last on PyPI, does not know this flag.
GID_HINT = "--hint-gid-index=7"


def controller_arguments(port, manage_port, link_type, gib):
    """What AIBrix's controller passes to a server."""
    ports = [f"--service-port={port}", f"--manage-port={manage_port}"]
    return [*ports, f"--link-type={link_type}", GID_HINT, f"--prealloc-size={gib}"]


class Server:
    """It has 1 GiB, and starts in the background."""

    def __init__(self, machine, port, manage_port):
        self.machine, self.port, self._manage_port = machine, port, manage_port
        self.start()

    def start(self):
        args = controller_arguments(self.port, self._manage_port, "Ethernet", 1)
        args.remove(GID_HINT)
        self._pid = self.machine.spawn(
            guest_files.server_environment() / "bin/infinistore",
            *(*args, f"--dev-name={guest_files.DEVICE}", "--log-level=error"),
        )

    def signal(self, name):
        self.machine.run("kill", f"-{name}", self._pid)

    def _ask(self, method, path):
        url = f"http://{ADDRESS}:{self._manage_port}/{path}"
        return requests.request(method, url, timeout=10).json()

    @property
    def num_objects(self):
        return self._ask("GET", "kvmap_len")["len"]

    def purge(self):
        self._ask("POST", "purge")

    def reset(self):
        """Empties it. It may have crashed when a client left, and is then restarted."""
        try:
            self.purge()
        except requests.RequestException:
            self.machine.run("sh", "-c", f"kill -KILL {self._pid} || true")
            self.start()

    def wait(self):
        def answers():
            with contextlib.suppress(requests.RequestException):
                return self.num_objects >= 0

        wait_until(answers, f"InfiniStore; see {self.machine.log_file}", 600)
        return self

    def connect(self):
        """InfiniStore's own client, which crashes this process if the server dies."""
        import infinistore

        config = infinistore.ClientConfig(
            host_addr=ADDRESS, service_port=self.port, connection_type="TCP"
        )
        connection = infinistore.InfinityConnection(config)
        connection.connect()
        return contextlib.closing(connection)

    def variables(self, **values):
        where = {
            "INFINISTORE_HOST_ADDR": ADDRESS,
            "INFINISTORE_SERVICE_PORT": self.port,
        }
        return _variables(**where | values)


def _variables(**values):
    usual = {
        "L1_CACHE_ENABLED": 0,
        "L2_CACHE_BACKEND": "infinistore",
        # Only the guest has an RDMA device.
        "INFINISTORE_CONNECTION_TYPE": "TCP",
    }
    return store.variables(**usual | values)


@contextlib.contextmanager
def servers(count, logs):
    if not os.environ.get("STAGEWISE_TESTBED_ISOLATED"):
        pytest.skip("the guest's link needs a network namespace")
    with guest.Guest(logs) as machine:
        started = [Server(machine, 12345 + i, 18080 + i) for i in range(count)]
        yield [server.wait() for server in started]


class Redis:
    """It runs once started, and listens at `host`."""

    def __init__(self, host="127.0.0.1"):
        self._host, self._port, self._process = host, free_port(), None
        self._client = redis.Redis(host, self._port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return self._client.ping()

        options = ["--bind", self._host, "--port", str(self._port), "--save", ""]
        self._process = subprocess.Popen(
            ["redis-server", *options, "--protected-mode", "no"],
            stdout=subprocess.DEVNULL,
        )
        wait_until(answers, "Redis")
        return self

    def stop(self):
        if self._process:
            stop_process_tree(self._process)

    def publish(self, members):
        """Lists servers as AIBrix's controller does. Text is written as it is."""
        if not isinstance(members, str):
            nodes = [
                {
                    "addr": ADDRESS,
                    "port": server.port,
                    "slots": [{"start": 64 * i, "end": 64 * i + 63}],
                }
                for i, server in enumerate(members)
            ]
            members = json.dumps({"nodes": nodes})
        self._client.set(CLUSTER_KEY, members)

    def variables(self, **values):
        return _variables(
            META_SERVICE_BACKEND="redis",
            META_SERVICE_URL=f"redis://{self._host}:{self._port}",
            META_SERVICE_CLUSTER_META_KEY=CLUSTER_KEY,
            **values,
        )
