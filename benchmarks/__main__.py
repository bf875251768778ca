"""Runs benchmarks, each in a testbed of its own, and reports them."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.results import Comparison, Result, Skipped
from benchmarks.settings import MODEL_VARIABLE, NO_GUEST_VARIABLE, PACKAGES_VARIABLE
from stagewise.errors import StagewiseError
from testbed import demo
from testbed.maintain.checkout import code_digest
from testbed.setup import provision, sandbox, trees
from testbed.setup.cache import CHECKOUT, SetupError, progress
from testbed.store import guest_files

NAMES = [
    "serving",
    "confirmation",
    "transfer",
    "large_models",
    "streaming",
    "overlap",
    "planning",
    "hit_rate",
    "handshake",
    "steps",
    "input_proof",
    "store",
    "warm_prompt",
    "grouping",
]
JSON_VERSION = 1
# These build vLLM's model classes, which import Triton.
_WITH_TRITON = {"large_models", "planning", "streaming"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(NAMES)}")
    parser.add_argument(
        "--out",
        type=Path,
        default=CHECKOUT / "dist" / "bench",
        help="the folder for results.json, chart.svg and the logs",
    )
    parser.add_argument(
        "--trial", action="store_true", help="only see that they run, at a tiny size"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="keep the results of those that have run to their end on this code",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"no benchmark {unknown[0]!r}. Choose from: {', '.join(NAMES)}")
    args.names, args.out = list(dict.fromkeys(args.names or NAMES)), args.out.resolve()
    return args


def _read(path: Path) -> Iterator[Result]:
    for fields in map(json.loads, path.read_text().splitlines()):
        yield Skipped(**fields) if "reason" in fields else Comparison(**fields)


def _why_no_guest() -> str:
    try:
        guest_files.prepare()
    except SetupError as error:
        return str(error)
    return ""


def _run_all(names: list[str], out: Path, is_trial: bool, resume: bool) -> bool:
    """Returns whether each ran to its end. A missed target is only a result."""
    out.mkdir(parents=True, exist_ok=True)
    needs_model = "warm_prompt" in names and not is_trial
    env = [
        f"{PACKAGES_VARIABLE}={provision.bench_packages()}",
        f"{MODEL_VARIABLE}={''.join(demo.download_model()) if needs_model else ''}",
        f"{NO_GUEST_VARIABLE}={_why_no_guest() if 'store' in names else ''}",
        "VLLM_LOGGING_LEVEL=ERROR",
    ]
    tree, statuses = trees.patched_tree(), []

    def run(label: str, module: str, *args: object) -> None:
        progress(f"{time.strftime('%X')} {label} ...")
        command = ["env", *env, "python", "-m", f"benchmarks.{module}", *map(str, args)]
        with (out / f"{label}.log").open("w") as log:
            status = sandbox.run(
                command,
                tree,
                triton=label in _WITH_TRITON,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        statuses.append(status)
        if status:
            progress(f"{label} failed. See {log.name}")

    results: list[tuple[str, Result]] = []
    size = "trial" if is_trial else "full"
    stamp = f"{code_digest(CHECKOUT)} {size}\n" if (CHECKOUT / ".git").exists() else ""
    for name in names:
        lines, done = out / f"{name}.jsonl", out / f"{name}.done"
        if resume and stamp and done.exists() and done.read_text() == stamp:
            progress(f"{name} has run on this code.")
        else:
            done.unlink(missing_ok=True)
            lines.write_text("")
            run(name, "one", name, lines, size)
            if not statuses[-1]:
                done.write_text(stamp)
        results += [(name, result) for result in _read(lines)]
    document = {
        "version": JSON_VERSION,
        "trial": is_trial,
        "machine": report.machine(),
        "patch_set": trees.series().digest,
        "results": [{"benchmark": n} | result.as_json() for n, result in results],
    }
    (out / "results.json").write_text(json.dumps(document, indent=1))
    run("chart", "chart", out / "results.json", out / "chart.svg")
    print(report.table(result for _, result in results))
    print(f"\nCPU and TCP figures. The JSON and the chart are in {out}")
    return not any(statuses)


def main() -> int | str:
    args = _arguments()
    try:
        return 0 if _run_all(args.names, args.out, args.trial, args.resume) else 1
    except (OSError, SetupError, StagewiseError) as error:
        return f"benchmarks: error: {error}"
    except KeyboardInterrupt:
        return 130


sys.exit(main())
