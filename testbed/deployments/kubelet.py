"""Stands in for the scheduler and a kubelet: each engine's pod is a host of its own."""

import contextlib
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from testbed.engines.hosts import Host
from testbed.engines.servers import Engine


def engine_args(container):
    """Its flags. The model is the test's, and a CPU has no room for its TP size."""
    return [arg for arg in container["args"][1:] if "tensor-parallel" not in arg]


class Kubelet:
    """Runs the pods whose container is named `vllm`.

    Attributes:
        received: For each pod that has left, how many tokens of KV it had received.
    """

    def __init__(self, cluster, model, logs):
        self._cluster, self._model, self._logs = cluster, model, logs
        self._pool, self._stop = ThreadPoolExecutor(16), threading.Event()
        self._leaving, self.received = {}, {}
        self._jobs = [self._pool.submit(self._watch)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        self.raise_any_error()

    def raise_any_error(self):
        for job in list(self._jobs):
            if job.done():
                job.result()

    def _watch(self):
        while not self._stop.wait(0.25):
            for pod in self._cluster.call("GET", "pods")["items"]:
                name = pod["metadata"]["name"]
                if pod["spec"]["containers"][0]["name"] != "vllm":
                    continue
                if name not in self._leaving:
                    self._leaving[name] = threading.Event()
                    self._jobs.append(self._pool.submit(self._run, name, pod["spec"]))
                if "deletionTimestamp" in pod["metadata"]:
                    self._leaving[name].set()
        for event in self._leaving.values():
            event.set()

    def _run(self, name, spec):
        call, (container,) = self._cluster.call, spec["containers"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        call("POST", f"pods/{name}/binding", binding)
        port = container["readinessProbe"]["httpGet"]["port"]
        how = {"role": None, "args": engine_args(container), "port": port}
        (logs := self._logs / name).mkdir()
        with (
            Host(name) as host,
            Engine(self._model, "1x1", logs, host=host, **how) as engine,
        ):
            engine.wait()
            ready = [{"type": "Ready", "status": "True"}]
            status = {"phase": "Running", "podIP": host.ip, "conditions": ready}
            status["podIPs"] = [{"ip": host.ip}]
            call("PATCH", f"pods/{name}/status", {"status": status})
            self._leaving[name].wait()
            deadline = time.monotonic() + spec["terminationGracePeriodSeconds"]
            self.received[name] = engine.tokens_received
            hook = container.get("lifecycle", {}).get("preStop", {})
            if self._stop.wait(hook.get("sleep", {}).get("seconds", 0)):
                return
            engine.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                engine.process.wait(deadline - time.monotonic())
        call("DELETE", f"pods/{name}", gracePeriodSeconds=0)
