"""`stagewise edit`: lays a series out as git commits."""

import argparse
from pathlib import Path
from typing import Any

from stagewise.series import default_home

SUMMARY = "lay a series out as git commits on vLLM's source"
EPILOG = """\
example:
  stagewise edit vllm-0.36.0.tar.gz work
  (change the commits in work/, then run `stagewise export work`)"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="vLLM's sdist, packed or unpacked"
    )
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="the git repository to create"
    )
    parser.add_argument(
        "--vllm", metavar="VERSION", help="the series (default: the source's version)"
    )


def run(args: argparse.Namespace) -> tuple[int, dict[str, Any], str]:
    """Run the command. Returns its exit status, JSON document and text."""
    from stagewise.maintain import workbench

    series = workbench.lay_out(default_home(), args.source, args.folder, args.vllm)
    names = [patch.name for patch in series.patches]
    document = {"path": str(args.folder), "series": series.version, "patches": names}
    return 0, document, f"{args.folder} holds {len(names)} commits on vLLM's source."
