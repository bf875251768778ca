"""Runs one benchmark inside the testbed, and writes a line of JSON for each result."""

import importlib
import json
import random
import sys
from dataclasses import asdict

from benchmarks.results import Effort


def main(name: str, output: str, size: str) -> None:
    random.seed(0)
    with open(output, "w") as file:
        module = importlib.import_module(f"benchmarks.{name}")
        for result in module.run(Effort(is_trial=size == "trial")):
            print(json.dumps(asdict(result)), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
