"""Rigs that offload: to our store, and to vLLM's own file-system tier."""

import os
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.rig import Rig, cache_bytes
from stagewise_testbed import fake_cuda
from testbed.sim.engine import run_until
from testbed.store import objects as store
from vllm.config import KVTransferConfig

CHUNK_TOKENS = 256
# Nothing waits for a disk here, so more threads than cores only get in the way.
THREADS = {"L2_CACHE_NUM_ASYNC_WORKERS": min(8, len(os.sched_getaffinity(0)))}


class _OffloadingRig(Rig):
    def __init__(
        self, model: Any, layout: str, name: str, extra: Any, **options: Any
    ) -> None:
        fake_cuda.install()
        config = KVTransferConfig(
            kv_connector=name, kv_role="kv_both", kv_connector_extra_config=extra
        )
        super().__init__(model, layout, role=None, kv_transfer_config=config, **options)
        self.executor.offloads = True

    def forget(self) -> None:
        """Leaves the next request nothing in the prefix cache."""
        self.settle()
        assert self.scheduler.reset_prefix_cache()
        self.release()

    def store(self, prompts: list[list[int]]) -> None:
        for prompt in prompts:
            self.submit(prompt, max_tokens=1)
        self.forget()

    def timed_store(self, prompt: list[int], folder: Path) -> float:
        """In GB a second, until the files are in place, less the model's own time."""
        self.forget()
        computing, run_model = 0.0, self.executor._run_model

        def timed(step: Any) -> Any:
            nonlocal computing
            began = time.perf_counter()
            sampled = run_model(step)
            computing += time.perf_counter() - began
            return sampled

        def is_stored() -> bool:
            if self.is_busy():
                return False
            files = [
                p for p in folder.rglob("*") if p.is_file() and "tmp" not in p.name
            ]
            return sum(file.stat().st_size for file in files) >= size

        size, start = cache_bytes(self.model, len(prompt) - 1), time.perf_counter()
        with patch.object(self.executor, "_run_model", timed):
            self.submit(prompt, max_tokens=1)
            run_until(is_stored, self)
        speed = size / (time.perf_counter() - start - computing) / 1e9
        for file in [path for path in folder.rglob("*") if path.is_file()]:
            file.unlink()
        return speed

    def warm_load(self, prompts: list[list[int]], turn: int) -> float:
        """In GB a second."""
        prompt = prompts[turn % len(prompts)]
        self.forget()
        return cache_bytes(self.model, len(prompt) - 1) / self.load(prompt).wall / 1e9


class StoreRig(_OffloadingRig):
    """The AIBrix connector with no L1."""

    def __init__(
        self,
        model: Any,
        layout: str,
        folder: Path,
        settings: dict[str, int] | None = None,
        extra: Any = None,
        **options: Any,
    ) -> None:
        env = store.on_disk(folder, **{"BLOCK_SIZE": CHUNK_TOKENS} | (settings or {}))
        options["env"] = env | options.get("env", {})
        super().__init__(model, layout, store.CONNECTOR, extra or {}, **options)

    def host_bytes(self) -> tuple[int, int]:
        """The first worker's slots that have been used, and its client's own memory."""
        worker = self.workers[0].connector.connector_worker.worker
        client = psutil.Process(worker._link._client.pid).memory_info()
        return os.fstat(worker._host.fd).st_blocks * 512, client.rss - client.shared


class TieringRig(_OffloadingRig):
    """vLLM's own offloading, with a CPU tier that holds `tokens`."""

    def __init__(self, model: Any, layout: str, folder: Path, tokens: int) -> None:
        extra = {
            "spec_name": "TieringOffloadingSpec",
            "block_size": CHUNK_TOKENS,
            "cpu_bytes_to_use": cache_bytes(model, tokens),
            "secondary_tiers": [{"type": "fs", "root_dir": str(folder)}],
        }
        super().__init__(model, layout, "OffloadingConnector", extra)
