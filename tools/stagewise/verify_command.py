"""`stagewise verify`: its arguments and its output."""

import argparse
import os
import time
from dataclasses import asdict
from typing import Any

from stagewise.errors import StagewiseError

EXIT_UNKNOWN = 3

SUMMARY = "prove that a running prefill and decode pair works"
EPILOG = """\
example:
  VLLM_API_KEY=... stagewise verify --prefill http://p:8000 --decode http://d:8000

exit status: 0 proved; 1 a check failed, or an engine cannot be used; 2 wrong usage;
3 nothing failed, but a check could not tell"""


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < 1e6:
        raise argparse.ArgumentTypeError("it must be above 0 and below a million")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}", required=True, metavar="URL", help=f"the {role} engine itself"
        )
    parser.add_argument(
        "--tolerance",
        type=_positive,
        default=0.4,
        help="the largest difference in logprobs (default: 0.4, for bfloat16)",
    )
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=55,
        metavar="SECONDS",
        help="for the whole run (default: 55)",
    )


def run(args: argparse.Namespace) -> tuple[int, dict[str, Any], str]:
    """Run the command. Returns its exit status, JSON document and text."""
    from rich.console import Console

    from stagewise.display import table
    from stagewise.verify.proof import FAIL, UNKNOWN, prove
    from stagewise.verify.server import KEY_VARIABLE, Server

    start, key = time.monotonic(), os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise StagewiseError(
            "bad-key",
            f"{KEY_VARIABLE} is not one line of ASCII. Set it to the key alone.",
        )
    with Console(stderr=True).status("Connecting") as progress:
        prefill, decode = (
            Server(role, getattr(args, role), key, start + args.timeout)
            for role in ("prefill", "decode")
        )
        checks = prove(prefill, decode, args.tolerance, progress.update)

    results = {check.result for check in checks}
    status, verdict = 0, "The pair works"
    if FAIL in results:
        status, verdict = 1, "The pair does not work"
    elif UNKNOWN in results:
        status, verdict = EXIT_UNKNOWN, "The pair is not proved"
    seconds = round(time.monotonic() - start, 1)
    rows = [(check.name, check.result, check.detail) for check in checks]
    text = f"{table(('Check', 'Result', ''), rows)}\n{verdict} ({seconds} s)."
    checked = [asdict(check) for check in checks]
    return status, {"model": decode.model, "checks": checked, "seconds": seconds}, text
