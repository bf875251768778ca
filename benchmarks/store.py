"""Loads and stores on tmpfs, beside vLLM's own file-system tier and across layouts."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import infinistore
from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, interleave
from benchmarks.rig import LLAMA_70B, TINY
from benchmarks.settings import TMPFS
from benchmarks.store_rigs import CHUNK_TOKENS, THREADS, StoreRig, TieringRig
from testbed.sim.pair import new_prompt
from testbed.store import objects as store
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix import spec

OTHER_LAYOUTS = ("2x2", "1x3")
PEER = "vLLM's fs tier"
# They take turns, so that a host cache with room for one never has the next.
_PROMPTS = 2


def _loads(effort: Effort, model: Any, tokens: int, root: Path) -> Iterator[Result]:
    prompts = [new_prompt(tokens + 1) for _ in range(_PROMPTS)]
    others = effort.pick(OTHER_LAYOUTS, OTHER_LAYOUTS[:1])
    with contextlib.ExitStack() as stack:
        start = functools.partial(Remote, StoreRig, model)
        rigs = {
            layout: stack.enter_context(start(layout, root / "ours", THREADS))
            for layout in ("1x1", *others)
        }
        rigs[PEER] = stack.enter_context(
            Remote(TieringRig, model, "1x1", root / "vllm", tokens)
        )
        for rig in rigs.values():
            rig.age("decode", effort.aging)
        for prompt in prompts:
            rigs["1x1"].store([prompt])
            rigs[PEER].store([prompt])
        speeds = interleave(
            {n: functools.partial(rig.warm_load, prompts) for n, rig in rigs.items()},
            effort.rounds(15),
            warm_up=_PROMPTS,
        )
        slots, client = rigs["1x1"].host_bytes()
    for layout in "1x1", *others:
        measure = "Store load" + " across layouts" * (layout in others)
        case = f"{layout} from 1x1"
        yield Comparison(measure, case, "GB/s", speeds[layout], PEER, speeds[PEER], 0.8)
    yield Comparison(
        "Host memory of a worker and its client",
        "1x1, after stores and loads",
        "MB",
        [(slots + client) / 1e6],
        "the staging buffer",
        [spec.DEFAULT_STAGING_BYTES / 1e6],
        at_most=1,
        facts={"client_mb": client / 1e6},
    )


def _stores(effort: Effort, model: Any, tokens: int, root: Path) -> Iterator[Result]:
    def speed(rig: Any, folder: Path, turn: int) -> Any:
        return rig.timed_store(new_prompt(tokens + 1), folder)

    limited = THREADS | {"SHFS_CAPACITY_GB": 100}
    with contextlib.ExitStack() as stack:
        rigs = {
            "ours": Remote(StoreRig, model, "1x1", root / "ours", limited),
            "vllm": Remote(TieringRig, model, "1x1", root / "vllm", tokens),
        }
        stores = {
            name: functools.partial(speed, stack.enter_context(rig), root / name)
            for name, rig in rigs.items()
        }
        speeds = interleave(stores, effort.rounds(9))
    yield Comparison("Storing", "1x1", "GB/s", speeds["ours"], PEER, speeds["vllm"])

    with Remote(StoreRig, model, "2x2", root / "files", THREADS) as rig:
        rig.store([new_prompt(tokens + 1)])
    files = len(store.files(root / "files")) / (tokens // CHUNK_TOKENS)
    yield Comparison(
        "Files in a chunk", "2x2", "", [files], "its ranks", [4], at_most=1
    )


def run(effort: Effort) -> Iterator[Result]:
    model, tokens = effort.pick((LLAMA_70B, 2048), (TINY, 512))
    for measure in _loads, _stores:
        with tempfile.TemporaryDirectory(dir=TMPFS) as root:
            yield from measure(effort, model, tokens, Path(root))
    yield from infinistore.run(effort)
