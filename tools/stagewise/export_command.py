"""`stagewise export`: writes commits back to `patches/` and `overlay/`."""

import argparse
from pathlib import Path
from typing import Any

from stagewise.series import default_home

SUMMARY = "write the commits of `stagewise edit` back to patches/ and overlay/"
EPILOG = """\
examples:
  stagewise export work
  stagewise export work --check    exit with 1 if the files are stale"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="what `stagewise edit` created"
    )
    parser.add_argument(
        "--check", action="store_true", help="list the stale files and write nothing"
    )


def run(args: argparse.Namespace) -> tuple[int, dict[str, Any], str]:
    """Run the command. Returns its exit status, JSON document and text."""
    from stagewise import workbench

    stale = workbench.export(default_home(), args.folder, check=args.check)
    verb = "stale" if args.check else "updated"
    text = "\n".join(f"{verb}: {path}" for path in stale) or "Up to date."
    return int(args.check and bool(stale)), {"files": stale}, text
