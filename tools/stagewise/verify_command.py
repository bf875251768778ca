"""`stagewise verify`: its arguments and its output."""

import argparse
import itertools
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
            f"--{role}",
            required=True,
            action="extend",
            nargs="+",
            metavar="URL",
            help=f"each {role} engine itself; every pair is proved",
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
        help="for each pair (default: 55)",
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
    pairs = list(itertools.product(args.prefill, args.decode))
    checks: list[dict[str, str]] = []
    lines = []
    with Console(stderr=True).status("Connecting") as progress:

        def connect(role: str, url: str, begun: float) -> Server:
            return Server(role, url, key, begun + args.timeout)

        # A wrong URL shows before any pair is tried.
        for role in ("prefill", "decode") if len(pairs) > 1 else ():
            for url in getattr(args, role):
                connect(role, url, time.monotonic())
        for urls in pairs:
            begun = time.monotonic()
            prefill = connect("prefill", urls[0], begun)
            decode = connect("decode", urls[1], begun)
            found = prove(prefill, decode, args.tolerance, progress.update)
            names = {"prefill": prefill.address, "decode": decode.address}
            checks += (asdict(check) | names for check in found)
            if len(pairs) > 1:
                lines.append(f"From {prefill.address} to {decode.address}:")
            rows = [(check.name, check.result, check.detail) for check in found]
            lines.append(table(("Check", "Result", ""), rows))

    results = {check["result"] for check in checks}
    every, one = ("Every pair", "A pair") if len(pairs) > 1 else ("The pair",) * 2
    status, verdict = 0, f"{every} works"
    if FAIL in results:
        status, verdict = 1, f"{one} does not work"
    elif UNKNOWN in results:
        status, verdict = EXIT_UNKNOWN, f"{one} is not proved"
    seconds = round(time.monotonic() - start, 1)
    text = "\n".join([*lines, f"{verdict} ({seconds} s)."])
    return status, {"model": decode.model, "checks": checks, "seconds": seconds}, text
