"""Starts real `vllm serve` engines and talks to them."""

import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from testbed import cuda
from testbed.layout import Layout
from testbed.models import NEW_TOKENS
from testbed.setup import sandbox

CONNECTORS = {"pull": "NixlConnector", "push": "NixlPushConnector"}
START_SECONDS = 600
REQUEST_SECONDS = 60

# What fits many engines on a small CPU. Later arguments override these.
DEFAULT_ARGS = [
    "--dtype=float32",
    "--enforce-eager",
    "--skip-tokenizer-init",
    "--block-size=32",
    "--max-model-len=1024",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=512",
]
# The GPU runner's worker reports its memory, as a GPU does, and it keeps its cache.
_RUNNER_ARGS = {
    "gpu": DEFAULT_ARGS,
    "cpu": [*DEFAULT_ARGS, "--kv-cache-memory-bytes=64M", "--no-enable-prefix-caching"],
    "fake-cuda": [*DEFAULT_ARGS, *cuda.ENGINE_ARGS],
    # On a real GPU, the caller chooses.
    "cuda": [],
}
_ports = itertools.cycle(range(20000 + os.getpid() % 50 * 100, 32000))


class StartError(Exception):
    """An engine did not start. The message ends with its log."""


def free_port(span=1):
    """A free port below the range from which the kernel hands them out.

    The `span` ports from it on are not given out again soon.
    """
    for port in itertools.islice(_ports, 10000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            list(itertools.islice(_ports, span - 1))
            return port
    raise OSError("no free port")


def process_tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def kill_tree(pid):
    """Kill a process that we started, and its descendants."""
    for member in process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def stop_process_tree(process):
    if process.poll() is None:
        kill_tree(process.pid)
    process.wait()


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)


@contextlib.contextmanager
def running(command, log_file, env=None):
    """A process with further variables, which is killed with its children at last."""
    with log_file.open("w") as log:
        everything = os.environ | (env or {})
        process = subprocess.Popen(command, env=everything, stdout=log, stderr=log)
    try:
        yield process
    finally:
        stop_process_tree(process)


class Client:
    """Talks to an engine, or to anything that has its API."""

    def __init__(self, url):
        self.url = url

    def complete(
        self,
        prompt,
        params=None,
        max_tokens=NEW_TOKENS,
        request_id=None,
        timeout=REQUEST_SECONDS,
        **more,
    ):
        """A greedy completion, with token ids and logprobs, and any more fields."""
        if more.get("n", 1) > 1:
            # vLLM refuses several samples at temperature 0.
            more |= {"temperature": 1, "top_k": 1}
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "kv_transfer_params": params,
        }
        reply = requests.post(
            f"{self.url}/v1/completions",
            json=body | more,
            headers={"X-Request-Id": request_id or uuid.uuid4().hex},
            timeout=timeout,
        )
        reply.raise_for_status()
        return reply.json()

    def embed(self, prompts):
        reply = requests.post(
            f"{self.url}/v1/embeddings",
            json={"input": prompts},
            timeout=REQUEST_SECONDS,
        )
        reply.raise_for_status()
        return [each["embedding"] for each in reply.json()["data"]]

    def develop(self, path, **body):
        """Call an endpoint that `VLLM_SERVER_DEV_MODE=1` adds."""
        reply = requests.post(f"{self.url}/{path}", json=body, timeout=REQUEST_SECONDS)
        reply.raise_for_status()

    def samples(self, name):
        text = requests.get(f"{self.url}/metrics", timeout=REQUEST_SECONDS).text
        families = text_string_to_metric_families(text)
        found = [s for f in families for s in f.samples if s.name == f"vllm:{name}"]
        assert found, f"no metric named {name}"
        return found

    def counter(self, name, **labels):
        """Like `metric`, for one that appears only when it first counts."""
        try:
            return self.metric(f"{name}_total", **labels)
        except AssertionError:
            return 0

    def metric(self, name, **labels):
        matching = (s for s in self.samples(name) if labels.items() <= s.labels.items())
        return sum(sample.value for sample in matching)

    @property
    def tokens_received(self):
        """How many prompt tokens got their KV from another engine."""
        name = "prompt_tokens_by_source_total"
        return int(self.metric(name, source="external_kv_transfer"))

    @property
    def num_blocks(self):
        return int(self.samples("cache_config_info")[0].labels["num_gpu_blocks"])


class Engine(Client):
    """One `vllm serve`. It starts at once; `wait` blocks until it serves."""

    def __init__(
        self,
        model,
        layout,
        logs,
        *,
        role="kv_both",
        mode="pull",
        args=(),
        env=None,
        tree=None,
        host=None,
        connector=None,
        runner="cpu",
        python=sys.executable,
        port=None,
    ):
        self.model, self.name = model, layout
        self.layout = Layout.parse(layout)
        port = port or free_port()
        address = host.ip if host else "127.0.0.1"
        super().__init__(f"http://{address}:{port}")
        self.log_file = logs / f"engine-{port}.log"
        command = [
            *(host.prefix if host else ()),
            *(python, "-m", "vllm.entrypoints.cli.main", "serve", model.path),
            *(
                *_RUNNER_ARGS[runner],
                *model.engine_args,
                f"--host={address}",
                f"--port={port}",
            ),
            *("-tp", str(self.layout.tp), "-pp", str(self.layout.pp), *args),
        ]
        if role:
            config = {"kv_connector": CONNECTORS[mode], "kv_role": role}
            config |= connector or {}
            command += ["--kv-transfer-config", json.dumps(config)]
        env = {
            **(sandbox.environment(tree) if tree else os.environ),
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port(span=8)),
            **(host.env if host else {}),
            **self.layout.env,
            **(env or {}),
        }
        if runner == "gpu":
            env = sandbox.with_triton(env, python) | {
                "STAGEWISE_TESTBED_RUNNER": runner
            }
        elif runner == "fake-cuda":
            env = cuda.environment(env)
        self._command, self._env = command, env
        self.start()

    def start(self):
        """Start it, or start it again at the same addresses."""
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=log
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        stop_process_tree(self.process)

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def workers(self):
        """What each worker of the GPU runner says that it runs."""
        return [*map(json.loads, re.findall(r"Testbed worker: (.*?}})", self.log))]

    def is_healthy(self):
        try:
            return requests.get(f"{self.url}/health", timeout=10).ok
        except requests.RequestException:
            return False

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                errors = dict.fromkeys(re.findall(r"(?<!`)\b\w+Error: .*", self.log))
                summary = "\n".join([*errors, f"The log is {self.log_file}."])
                raise StartError(f"{self.name} did not start:\n{summary}")
            time.sleep(0.5)
        return self
