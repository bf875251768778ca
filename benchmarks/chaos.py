"""The chaos run on stock vLLM and on the patched one, in a layout that both accept."""

import argparse
import tempfile
from pathlib import Path

from testbed.faults.chaos import Chaos
from testbed.setup import provision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", choices=["stock", "patched"])
    parser.add_argument("mode", choices=["pull", "push"])
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    tree = provision.stock_tree() if args.tree == "stock" else None
    with tempfile.TemporaryDirectory() as logs:
        chaos = Chaos(Path(logs), args.mode, ("1x2:2,4", "1x1"), tree)
        print(chaos.run(args.requests))


if __name__ == "__main__":
    main()
