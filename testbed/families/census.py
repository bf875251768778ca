"""Tries vLLM's architectures between unequal layouts: `census [ARCHITECTURE ...]`.

It keeps each result in dist/census.json, and goes on from there while the patches are
the same. Architectures that are named are tried again. Otherwise it ends by writing
docs/models.md and the list that `stagewise check` reads. It exits with 1 if an
architecture gives wrong tokens, or breaks.
"""

import itertools
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed.families import census_report
from testbed.families.case import Case, Outcome, runner
from testbed.families.census_report import ONE_TP, SOME_PARTITIONS, Result
from testbed.layout import Layout
from testbed.setup import sandbox, trees
from testbed.setup.cache import CHECKOUT

# A stage of one layer lacks some kinds of layer, such as those with experts or KV.
TRIALS = {
    "pull": ("1x2:1,*", "2x3", "pull"),
    "push": ("2x3", "1x2:*,1", "push"),
    "store": ("1x2", "2x3", "store"),
    "sizes": ("2x1", "2x1", "sizes"),
}
_STORE_WITH_ONE_TP = "2x2", "2x3", "store"
_RUNNERS = 2


def architectures() -> dict[str, bool]:
    """Those that generate, and whether each has stages."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "list")
        command = [sys.executable, "-m", "testbed.families.registry", file]
        subprocess.run(command, env=sandbox.with_triton(dict(os.environ)), check=True)
        return dict(json.loads(file.read_text()))


def _starting_at(case: Case, layers: Sequence[int]) -> Case:
    """With stages that start only at some of these layers."""

    def layout(text: str) -> str:
        tp, pp, _ = Layout.parse(text)
        starts = [0, *layers[len(layers) - pp + 1 :]]
        counts = [str(b - a) for a, b in itertools.pairwise(starts)]
        return f"{tp}x{pp}:{','.join([*counts, '*'])}"

    return case._replace(prefill=layout(case.prefill), decode=layout(case.decode))


def with_cures(run: Callable[[Case], Outcome], case: Case) -> Outcome:
    """If a layout is refused, the outcome after a user has done as the log says."""
    outcome = run(case)
    if "Decreasing `max_model_len`" in outcome.message:
        # The defaults of some classes have more KV than a simulated GPU holds.
        outcome = run(case := case._replace(settings=("--max-model-len=2048",)))
    if match := re.search(r"does not match num_hidden_layers=(\d+)", outcome.message):
        # Some classes make two layers of each. Only this run's own partition is wrong.
        rest = str(int(match[1]) - 1)
        layouts = {
            s: getattr(case, s).replace("*", rest) for s in ("prefill", "decode")
        }
        return run(case._replace(**layouts))
    if "give both the same TP size" in outcome.message:
        cured = run(case._replace(prefill="2x2", decode="2x3"))
        return cured._replace(message=ONE_TP) if cured.kind == "works" else cured
    if not (match := re.search(r"starts at one of the layers (.*\])", outcome.message)):
        return outcome
    cured = run(_starting_at(case, json.loads(match[1])))
    return cured._replace(message=SOME_PARTITIONS) if cured.kind == "works" else cured


def try_one(run: Callable[[Case], Outcome], name: str) -> Result:
    found = {}
    for trial, case in TRIALS.items():
        found[trial] = with_cures(run, Case(name, *case))
        if found[trial].kind == "unbuilt":
            return found
    if found["store"].kind == "missed":
        found["store with one TP"] = with_cures(run, Case(name, *_STORE_WITH_ONE_TP))
    return found


def take(names: Sequence[str], file: Path, again: bool = False) -> dict[str, Result]:
    """Each one's outcomes. The file keeps them too."""
    head = {"version": 2, "patch_set": trees.series().digest}
    saved = json.loads(file.read_text()) if file.exists() else {}
    results = {
        name: {trial: Outcome(*outcome) for trial, outcome in result.items()}
        for name, result in saved.get("results", {}).items()
        if head.items() <= saved.items()
    }
    wanted = [name for name in names if again or name not in results]
    waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for each in [*wanted, *[None] * _RUNNERS]:
        waiting.put(each)
    saving = threading.Lock()

    def work(_: int) -> None:
        with runner("Hopper") as run:
            for name in iter(waiting.get, None):
                result = try_one(run, name)
                with saving:
                    results[name] = result
                    draft = file.with_suffix(".tmp")
                    draft.write_text(json.dumps(head | {"results": results}))
                    draft.replace(file)
                    print(f"{name}: {census_report.verdict(result)}", flush=True)

    with ThreadPoolExecutor(_RUNNERS) as pool:
        list(pool.map(work, range(min(_RUNNERS, len(wanted)))))
    return {name: results[name] for name in names}


def main(named: Sequence[str]) -> bool:
    (output := CHECKOUT / "dist/census.json").parent.mkdir(exist_ok=True)
    has_stages = dict.fromkeys(named, True) or architectures()
    names = [name for name in has_stages if has_stages[name]]
    results = take(names, output, again=bool(named))
    counts = Counter(map(census_report.verdict, results.values()))
    print(*(f"{count:4} {verdict}" for verdict, count in counts.items()), sep="\n")
    if counts["wrong"] or counts["broken"]:
        print(f"{output} has each message. Nothing was published.")
        return False
    if not named:
        census_report.publish({name: results.get(name) for name in has_stages})
    return True


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
