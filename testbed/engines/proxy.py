"""Proxies in front of engines: the real vllm-router, and one that does damage."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
import yaml

from testbed.engines.servers import free_port, running, wait_until
from testbed.setup import provision
from testbed.setup.cache import CHECKOUT


@contextlib.contextmanager
def router(producers, consumers, logs, policy=None):
    """The router of `deploy/kubernetes`, but given these URLs. Yields its own."""
    text = (CHECKOUT / "deploy/kubernetes/prefill-decode.yaml").read_text()
    *_, deployment, _ = yaml.safe_load_all(text)
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    pin = (CHECKOUT / "requirements/router.in").read_text().split()[-1]
    assert pin in container["command"][2]
    port = free_port()
    args = [
        arg for arg in container["args"] if not re.search("discovery|selector", arg)
    ]
    args += (f"--prefill={url}" for url in producers)
    args += (f"--decode={url}" for url in consumers)
    args += [f"--policy={policy}"] if policy else []
    args += "--host=127.0.0.1", f"--port={port}", f"--prometheus-port={free_port()}"
    with running_router(args, f"http://127.0.0.1:{port}", logs) as url:
        yield url


@contextlib.contextmanager
def running_router(args, url, logs, env=None):
    """The router with these arguments. Yields `url` once the router answers there."""

    def is_up():
        assert process.poll() is None, f"the router exited; see {logs}"
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=10).ok

    with running([provision.router(), *args], logs / "router.log", env) as process:
        wait_until(is_up, "the router")
        yield url


def workers(url):
    """The URLs of the engines that a router knows."""
    reply = requests.get(f"{url}/workers", timeout=10).json()
    return {each["url"] for each in reply["workers"]}


@contextlib.contextmanager
def meddler(engine, change=None, key=None, change_reply=bytes):
    """Passes requests on after `change(body)`, if they have the key. Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = json.loads(
                self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null"
            )
            if key and self.headers["Authorization"] != f"Bearer {key}":
                return self.send_error(401)
            if change and self.path == "/v1/completions":
                change(body)
            headers = {"X-Request-Id": self.headers["X-Request-Id"]}
            # The client may have given up, and the test ended.
            with contextlib.suppress(OSError):
                reply = requests.request(
                    self.command, engine.url + self.path, json=body, headers=headers
                )
                self.send_response(reply.status_code)
                self.end_headers()
                self.wfile.write(change_reply(reply.content))

        do_GET = do_POST = relay

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
