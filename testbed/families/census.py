"""Tries vLLM's architectures between unequal layouts: `census [ARCHITECTURE ...]`.

It keeps each result in dist/census.json, and goes on from there while the patches are
the same. It exits with 1 if an architecture gives wrong tokens, or breaks.
"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from stagewise.check.models.model import ARCHITECTURES
from testbed.families.case import Case, Outcome, runner
from testbed.setup import trees
from testbed.setup.cache import CHECKOUT

MODES = "pull", "push", "store"
# An architecture's verdict is the first of these that one of its modes has.
VERDICTS = {
    "wrong": "wrong",
    "broken": "broken",
    "unbuilt": "could not be built",
    "start-up": "refused",
    "request": "refused",
    "missed": "works",
    "works": "works",
}


def with_stages() -> list[str]:
    rows = map(str.split, ARCHITECTURES.read_text().splitlines())
    return [name for name, support in rows if support == "stages"]


def _try(run: Callable[[Case], Outcome], name: str) -> dict[str, Outcome]:
    found = {}
    for mode in MODES:
        found[mode] = run(case := Case(name, "1x2", "2x3", mode))
        if "Decreasing `max_model_len`" in found[mode].message:
            # The defaults of some classes have more KV than a simulated GPU holds.
            found[mode] = run(case._replace(settings=("--max-model-len=2048",)))
        if found[mode].kind == "unbuilt":
            break
    return found


def take(names: Sequence[str], file: Path) -> dict[str, str]:
    """Each one's verdict. The file has the outcome and the message of each mode."""
    head = {"version": 1, "patch_set": trees.series().digest}
    saved = json.loads(file.read_text()) if file.exists() else {}
    results = saved["results"] if head.items() <= saved.items() else {}
    verdicts = {}
    with runner("Hopper") as run:
        for name in names:
            if name not in results:
                results[name] = _try(run, name)
                draft = file.with_suffix(".tmp")
                draft.write_text(json.dumps(head | {"results": results}, indent=1))
                draft.replace(file)
            kinds = {kind for kind, _ in results[name].values()}
            verdicts[name] = next(VERDICTS[kind] for kind in VERDICTS if kind in kinds)
            print(f"{name}: {verdicts[name]}", flush=True)
    return verdicts


if __name__ == "__main__":
    (output := CHECKOUT / "dist/census.json").parent.mkdir(exist_ok=True)
    counts = Counter(take(sys.argv[1:] or with_stages(), output).values())
    print(*(f"{count:4} {verdict}" for verdict, count in counts.items()), sep="\n")
    sys.exit(bool(counts["wrong"] or counts["broken"]))
