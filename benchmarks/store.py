"""Warm loads from tmpfs, beside vLLM's own file-system tier and across layouts."""

import contextlib
import functools
import os
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, interleave
from benchmarks.rig import LLAMA_70B, TINY, Rig, cache_bytes
from benchmarks.settings import TMPFS
from stagewise_testbed import fake_cuda
from testbed import store
from testbed.sim.pair import new_prompt
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix.store_client import objects
from vllm.v1.kv_offload.cpu import spec as cpu_spec

CHUNK_TOKENS = 256
OTHER_LAYOUTS = ("2x2", "1x3")
# They take turns, so that a host cache with room for one never has the next.
_PROMPTS = 2
# Nothing waits for a disk here, so more threads than cores only get in the way.
_THREADS = {"L2_CACHE_NUM_ASYNC_WORKERS": min(8, len(os.sched_getaffinity(0)))}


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
        super().__init__(
            model, layout, store.CONNECTOR, extra or {}, env=env, **options
        )


class TieringRig(_OffloadingRig):
    """vLLM's own offloading, with a CPU tier that holds `tokens`."""

    def __init__(self, model: Any, layout: str, folder: Path, tokens: int) -> None:
        extra = {
            "spec_name": "TieringOffloadingSpec",
            "block_size": CHUNK_TOKENS,
            "cpu_bytes_to_use": cache_bytes(model, tokens),
            "secondary_tiers": [{"type": "fs", "root_dir": str(folder)}],
        }
        gpu = Mock(wraps=cpu_spec.current_platform, is_cuda_alike=lambda: True)
        with patch.object(cpu_spec, "current_platform", gpu):
            super().__init__(model, layout, "OffloadingConnector", extra)


def _checksum_speed() -> float:
    """In GB a second, for one object that is in the CPU's cache."""
    data, count = memoryview(bytearray(128 << 10)), 2000
    seconds = timeit.timeit(lambda: objects.unseal(bytes(40), data), number=count)
    return len(data) * count / seconds / 1e9


def run(effort: Effort) -> Iterator[Result]:
    model, tokens = effort.pick((LLAMA_70B, 2048), (TINY, 512))
    prompts = [new_prompt(tokens + 1) for _ in range(_PROMPTS)]
    others = effort.pick(OTHER_LAYOUTS, OTHER_LAYOUTS[:1])
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=TMPFS)))
        start = functools.partial(Remote, StoreRig, model)
        rigs = {
            layout: stack.enter_context(start(layout, root / "ours", _THREADS))
            for layout in ("1x1", *others)
        }
        rigs["vLLM"] = stack.enter_context(
            Remote(TieringRig, model, "1x1", root / "vllm", tokens)
        )
        for rig in rigs.values():
            rig.age("decode", effort.aging)
        for prompt in prompts:
            rigs["1x1"].store([prompt])
            rigs["vLLM"].store([prompt])
        speeds = interleave(
            {n: functools.partial(rig.warm_load, prompts) for n, rig in rigs.items()},
            effort.rounds(15),
            warm_up=_PROMPTS,
        )
    same, peer = speeds["1x1"], ("vLLM's fs tier", speeds["vLLM"])
    facts = {"checksum_gb_per_core_second": _checksum_speed()}
    yield Comparison("Store load", "1x1 from 1x1", "GB/s", same, *peer, 1, None, facts)
    for layout in others:
        yield Comparison(
            "Store load across layouts",
            f"{layout} from 1x1",
            "GB/s",
            speeds[layout],
            "1x1 from 1x1",
            same,
            at_least=0.8,
        )
