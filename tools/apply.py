#!/usr/bin/env python3
"""Patch a vLLM tree. The same as `stagewise apply`, with nothing to install."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("stagewise: error: this needs Python 3.10 or newer.")
    # `python -I` leaves the script's folder off the path.
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from stagewise.cli import main

    sys.exit(main(["apply", *sys.argv[1:]]))
