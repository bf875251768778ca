"""Dynamo, Ray Serve LLM and smg, each before a pair with two stages on both sides."""

import contextlib
import functools
import json
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path

import psutil
import requests
import yaml

from testbed.engines.servers import (
    DEFAULT_ARGS,
    Client,
    Engine,
    free_port,
    kill_tree,
    process_tree,
    running,
    wait_until,
)
from testbed.setup import provision

NAME = "m"
BLOCKS = 64
ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_ARGS = [
    *(arg for arg in DEFAULT_ARGS if "tokenizer" not in arg),
    "--kv-cache-memory-bytes=64M",
    f"--num-gpu-blocks-override={BLOCKS}",
    f"--served-model-name={NAME}",
]


def _connector(role, **fields):
    return {"kv_connector": "NixlConnector", "kv_role": ROLES[role], **fields}


def _answers(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(url, timeout=60).ok


class FrontEnd:
    """It starts when entered.

    Attributes:
        fault: A file that names what is done to the legs, as in the plugin's `legs`.
        metrics: The URL at which the decoder has its metrics, if it has one.
    """

    packages = ""
    metrics = None

    def __init__(self, model, logs, args=(), decoder_settings=None):
        self._extra = {"prefill": {}, "decode": decoder_settings or {}}
        self._model, self._logs, self._args = model, logs, [*_ARGS, *args]
        self._port, self._stack = free_port(), contextlib.ExitStack()
        self.url, self.fault = f"http://127.0.0.1:{self._port}", logs / "fault"
        self.fault.write_text("")
        path = [provision.front_end_packages(self.packages), os.environ["PYTHONPATH"]]
        self._env = {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "STAGEWISE_TESTBED_LEG_FAULT": str(self.fault),
        }
        self._processes = {}

    def __enter__(self):
        with self._stack as stack:
            self._start()
            wait_until(self._serves, f"{self.packages}; see {self._logs}", 300)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _run(self, name, *args, **env):
        job = running(
            [sys.executable, *args], self._logs / f"{name}.log", self._env | env
        )
        self._processes[name] = self._stack.enter_context(job)

    def _serves(self):
        for name, process in self._processes.items():
            assert process.poll() is None, f"{name} has exited; see {self._logs}"
        with contextlib.suppress(requests.RequestException):
            reply = self.post("completions", prompt="A work", max_tokens=1)
            assert reply.status_code != 400, reply.text
            return reply.ok

    def post(self, path, **body):
        body = {"model": NAME, "temperature": 0, "ignore_eos": True} | body
        return requests.post(f"{self.url}/v1/{path}", json=body, timeout=120)

    def received(self, ask):
        """The reply to `ask`, and how many tokens' KV the decoder got for it."""
        decoder = Client(self.metrics)
        done = functools.partial(decoder.counter, "request_success")
        # An engine counts a request just after it has answered.
        time.sleep(1)
        requests_before, before = done(), decoder.tokens_received
        reply = ask()
        wait_until(lambda: done() > requests_before, "the decoder's count")
        return reply, decoder.tokens_received - before

    def kill_producer(self):
        kill_tree(self._processes["prefill"].pid)


class Smg(FrontEnd):
    packages = "smg"

    def _start(self):
        self.engines = {}
        for role, kv_role in ROLES.items():
            args = [*self._args, "--no-skip-tokenizer-init", "--enable-prefix-caching"]
            engine = Engine(
                self._model, "1x2", self._logs, role=kv_role, args=args, env=self._env
            )
            self.engines[role] = self._stack.enter_context(engine)
            self._processes[role] = engine.process
        self.metrics = self.engines["decode"].url
        self.start_router(self._port, kv_connector="NixlConnector")

    def start_router(self, port, **fields):
        """The fields are for each worker's registration."""
        url = f"http://127.0.0.1:{port}"
        self._run(
            f"smg-{port}",
            *("-m", "smg", "launch", "--pd-disaggregation", "--host=127.0.0.1"),
            *(f"--port={port}", f"--prometheus-port={free_port()}"),
        )
        wait_until(lambda: _answers(f"{url}/liveness"), "smg")
        for role, engine in self.engines.items():
            worker = {"url": engine.wait().url, "worker_type": role} | fields
            requests.post(f"{url}/workers", json=worker, timeout=60).raise_for_status()
        wait_until(lambda: _answers(f"{url}/readiness"), "smg's workers")
        return url


class Dynamo(FrontEnd):
    packages = "dynamo"

    def _start(self):
        hosts = "TCP_RPC", "TCP_RESPONSE_STREAM", "SYSTEM", "EVENT_PLANE"
        self._env |= {f"DYN_{each}_HOST": "127.0.0.1" for each in hosts} | {
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(self._logs / "discovery"),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
        }
        for role in ROLES:
            self.metrics = f"http://127.0.0.1:{(port := free_port())}"
            connector = _connector(role, kv_connector_extra_config=self._extra[role])
            self._run(
                role,
                *("-m", "dynamo.vllm", f"--model={self._model.path}", *self._args),
                *("--pipeline-parallel-size=2", f"--disaggregation-mode={role}"),
                f"--kv-transfer-config={json.dumps(connector)}",
                DYN_SYSTEM_PORT=str(port),
                VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port(8)),
            )
        address = "--http-host=127.0.0.1", f"--http-port={self._port}"
        self._run("frontend", "-m", "dynamo.frontend", *address)


class RayServe(FrontEnd):
    packages = "ray-serve"

    def _config(self, role):
        engine = {"pipeline_parallel_size": 2, "kv_transfer_config": _connector(role)}
        for name, _, value in (arg[2:].partition("=") for arg in self._args):
            engine[name.replace("-", "_")] = yaml.safe_load(value or "true")
        del engine["served_model_name"]
        return {
            "model_loading_config": {
                "model_id": NAME,
                "model_source": str(self._model.path),
            },
            "accelerator_config": {"kind": "cpu"},
            "log_engine_metrics": False,
            "deployment_config": {"num_replicas": 1, "health_check_timeout_s": 120},
            "engine_kwargs": engine | {"kv_cache_memory_bytes": 64 << 20},
        }

    def _start(self):
        config = {f"{role}_config": self._config(role) for role in ROLES}
        config["ingress_deployment_config"] = {"num_replicas": 1}
        program = Path(__file__).with_name("ray_serve_app.py")
        arguments = program, json.dumps(config), str(self._port)
        # Ray's socket paths must be short, which pytest's folders are not.
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory())
        self._env |= {"RAY_TMPDIR": scratch, "RAY_AUTH_MODE": "token"}
        self._env |= {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._run("serve", "-P", *arguments, VLLM_WORKER_MULTIPROC_METHOD="spawn")

    def received(self, ask):
        reply = ask(vllm_xargs={"report_kv_received": 1})
        return reply, reply.json()["kv_transfer_params"]["external_cached_tokens"]

    def kill_producer(self):
        def title(process):
            with contextlib.suppress(psutil.Error):
                return " ".join(process.cmdline())

        everyone = process_tree(self._processes["serve"].pid)
        (replica,) = (p for p in everyone if "Prefill" in (title(p) or ""))
        kill_tree(replica.pid)
