"""Runs the trials side by side, inside the sandbox, and writes the report."""

import argparse
import os
import platform
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from testbed.engines.servers import kill_tree
from testbed.gpu import trials
from testbed.setup import trees
from testbed.setup.cache import CHECKOUT

_WRITERS = "writers"
_NAMES = [*trials.TRIALS, _WRITERS]
# What the engines of one trial take.
_CORES, _BYTES = 2, 9 << 30


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make test-gpu GPU_ARGS=")
    parser.add_argument("--only", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--output", type=Path, default=CHECKOUT / "dist/gpu-report")
    parser.add_argument("--seconds", type=int, default=540, help="the time limit")
    parser.add_argument("--lengths", type=int, nargs="+", default=trials.LENGTHS)
    parser.add_argument("--engine-arg", action="append", default=[], metavar="ARG")
    return parser.parse_args()


def _machine() -> Iterator[str]:
    gpu = torch.cuda.get_device_properties(0)
    yield f"stagewise patch set {trees.series().digest}"
    yield (
        f"{torch.cuda.device_count()} x {gpu.name}, capability {gpu.major}.{gpu.minor}"
        f", {gpu.total_memory >> 30} GiB; CUDA {torch.version.cuda}"
    )
    packages = "vllm", "torch", "triton", "nixl", "transformers"
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    yield f"Python {platform.python_version()}, {versions}"


def _writers(logs: Path) -> Iterator[str]:
    """In a process of its own, as a kernel's fault would spoil this one."""
    (found := logs / "found.txt").touch()
    command = [sys.executable, "-m", "testbed.gpu.writers", found]
    with (logs / "writers.log").open("w") as log:
        status = subprocess.call(command, stdout=log, stderr=log)
    yield from found.read_text().splitlines()
    assert not status, f"see {log.name}"


def main() -> None:
    args, began = _arguments(), time.monotonic()
    lines: dict[str, list[str]] = {name: [] for name in args.only}
    verdicts = dict.fromkeys(args.only, f"FAIL, not done in {args.seconds} s")
    waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def work() -> None:
        for name in iter(waiting.get, None):
            (logs := args.output / name).mkdir(parents=True, exist_ok=True)
            for old in logs.iterdir():
                old.unlink()
            try:
                if trial := trials.TRIALS.get(name):
                    found = trials.run(trial, logs, args.lengths, args.engine_arg)
                else:
                    found = _writers(logs)
                for line in found:
                    lines[name].append(line)
                    print(f"{name}: {line}", flush=True)
                verdict = "pass"
            except Exception as error:
                (logs / "failure.log").write_text(traceback.format_exc())
                lines[name] += f"{type(error).__name__}: {error}".splitlines()
                verdict = "FAIL"
            verdicts[name] = f"{verdict}, after {time.monotonic() - began:.0f} s"
            print(f"{name}: {verdicts[name]}")

    memory = torch.cuda.get_device_properties(0).total_memory
    at_once = max(1, min(len(os.sched_getaffinity(0)) // _CORES, memory // _BYTES))
    threads = [threading.Thread(target=work, daemon=True) for _ in range(at_once)]
    for name in [*lines, *[None] * at_once]:
        waiting.put(name)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(began + args.seconds - time.monotonic())

    report = [*_machine(), *(f"engines also got {arg}" for arg in args.engine_arg)]
    for name, verdict in verdicts.items():
        report += ["", f"{name}: {verdict}", *(f"  {line}" for line in lines[name])]
    (file := args.output / "report.txt").write_text("\n".join([*report, ""]))
    print("", *report, "", f"The report is {file}, with the logs beside it.", sep="\n")
    # Trials that ran out of time still have engines, and threads that wait for them.
    for child in psutil.Process().children():
        kill_tree(child.pid)
    os._exit(not all(verdict.startswith("pass") for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
