"""Runs make's test targets, and prints each one's result and time."""

import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from testbed.maintain.checkout import code_digest
from testbed.setup.cache import CHECKOUT


def run(targets: Sequence[str], folder: Path = CHECKOUT, is_full: bool = False) -> int:
    """Returns 1 if one failed. A failure does not stop the others.

    A full run has the slow tests, and skips the targets that this code has passed.
    """
    file = folder / "dist" / ("test-full.json" if is_full else "test.json")
    code = code_digest(folder)
    saved = json.loads(file.read_text()) if is_full and file.exists() else {}
    results = saved["tiers"] if saved.get("code") == code else {}
    file.parent.mkdir(exist_ok=True)
    for target in targets:
        if results.get(target, {}).get("passed"):
            print(f"{target} has passed on this code. To run it again, delete {file}")
            continue
        start = time.monotonic()
        status = subprocess.call(["make", target, *["MARKS="] * is_full], cwd=folder)
        results[target] = {"passed": not status, "seconds": time.monotonic() - start}
        draft = file.with_suffix(".tmp")
        draft.write_text(json.dumps({"version": 1, "code": code, "tiers": results}))
        draft.replace(file)
    for target in targets:
        verdict = "passed" if results[target]["passed"] else "FAILED"
        print(f"{target:<18}{verdict}{results[target]['seconds'] / 60:8.1f} min")
    return int(not all(results[target]["passed"] for target in targets))
