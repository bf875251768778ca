"""`stagewise verify`: its arguments and its output."""

import argparse
import functools
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from stagewise.arguments import positive
from stagewise.errors import StagewiseError

EXIT_UNKNOWN = 3
_FLAGS = "prefill", "decode", "router", "store"

SUMMARY = "prove that a running prefill and decode pair, or a shared store, works"
EPILOG = """\
examples:
  VLLM_API_KEY=... stagewise verify --prefill http://p:8000 --decode http://d:8000
  stagewise verify --router http://router:9000
  stagewise verify --store http://a:8000 http://b:8000

exit status: 0 proved; 1 a check failed, or an engine cannot be used; 2 wrong usage;
3 nothing failed, but a check could not tell"""


def _count(least: int, most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not least <= (value := int(text)) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most}")
        return value

    return count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    for role, text in (
        ("prefill", "each prefill engine itself; every pair is proved"),
        ("decode", "each decode engine itself"),
        ("store", "two engines or more; each must load what each other one stored"),
    ):
        parser.add_argument(
            f"--{role}",
            action="extend",
            nargs="+",
            default=[],
            metavar="URL",
            help=text,
        )
    parser.add_argument("--router", metavar="URL", help="a router in front of pairs")
    parser.add_argument(
        "--metrics",
        action="extend",
        nargs="+",
        default=[],
        metavar="URL",
        help="with --router, where each decoder has /metrics; Dynamo needs it",
    )
    parser.add_argument("--model", help="the model to ask for (default: the first)")
    parser.add_argument(
        "--tolerance",
        type=positive,
        help="the largest difference in logprobs (default: twice the engines' noise)",
    )
    parser.add_argument(
        "--length",
        type=_count(2, 1 << 24),
        action="extend",
        nargs="+",
        default=[],
        metavar="TOKENS",
        help="also send prompts of these lengths",
    )
    parser.add_argument(
        "--load",
        # Each takes a socket, and a process often may have only 1,024.
        type=_count(1, 500),
        default=0,
        metavar="PROMPTS",
        help="also send so many prompts at once, up to 500",
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=55,
        metavar="SECONDS",
        help="for each pair (default: 55)",
    )


def _sides(args: argparse.Namespace) -> list[dict[str, tuple[str, str]]]:
    """For each proof, the flag and the URL of each server, by its role in the JSON."""
    given = {name for name in _FLAGS if getattr(args, name)}
    if args.metrics and given != {"router"}:
        raise argparse.ArgumentError(None, "--metrics goes with --router alone")
    if given == {"prefill", "decode"}:
        return [
            {"prefill": ("prefill", prefill), "decode": ("decode", decode)}
            for prefill, decode in itertools.product(args.prefill, args.decode)
        ]
    if given == {"router"}:
        return [{"router": ("router", args.router)}]
    if given == {"store"} and len(urls := dict.fromkeys(args.store)) > 1:
        return [
            {"writer": ("store", writer), "reader": ("store", reader)}
            for writer, reader in itertools.permutations(urls, 2)
        ]
    raise argparse.ArgumentError(
        None, "give --prefill and --decode, or --router, or --store with two engines"
    )


def _patch_set_warnings(digests: dict[str, str | None]) -> list[str]:
    """`digests` are by the name of each engine."""
    warnings = [
        f"{name} publishes no patch set. It is stock vLLM, has older patches, or has "
        "no metrics."
        for name, digest in digests.items()
        if digest is None
    ]
    if len({*digests.values()} - {None}) > 1:
        each = [f"{name} has {digest}" for name, digest in digests.items() if digest]
        warnings.append(f"the patch sets differ: {'; '.join(each)}.")
    return warnings


def run(args: argparse.Namespace) -> tuple[int, dict[str, Any], str]:
    """Run the command. Returns its exit status, JSON document and text."""
    sides = _sides(args)

    from rich.console import Console

    from stagewise.display import table
    from stagewise.verify.checks import FAIL, UNKNOWN, Check
    from stagewise.verify.endpoint import KEY_VARIABLE, Endpoint
    from stagewise.verify.plan import Plan
    from stagewise.verify.proof import prove
    from stagewise.verify.router import Router
    from stagewise.verify.router_proof import prove_router
    from stagewise.verify.server import Server
    from stagewise.verify.store_proof import prove_store

    start, key = time.monotonic(), os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise StagewiseError(
            "bad-key",
            f"{KEY_VARIABLE} is not one line of ASCII. Set it to the key alone.",
        )
    proof: Callable[..., list[Check]] = prove
    every, one = ("Every pair", "A pair") if len(sides) > 1 else ("The pair",) * 2
    if args.router:
        # Their counts are read after the last reply, which may come at the deadline.
        end = start + 2 * args.timeout
        urls = dict.fromkeys(url.removesuffix("/metrics") for url in args.metrics)
        decoders = [Endpoint("metrics", url, key, end) for url in urls]
        proof = functools.partial(prove_router, decoders=decoders)
        every = one = "The deployment"
    elif args.store:
        proof, every, one = prove_store, *("The store",) * 2
    kind = Router if args.router else Server
    plan = Plan(args.tolerance, args.length, args.load)
    checks: list[dict[str, str]] = []
    lines = []
    with Console(stderr=True).status("Connecting") as progress:
        # A wrong URL shows before any pair is tried.
        servers = {
            where: kind(*where, key, start + args.timeout, args.model)
            for where in dict.fromkeys(w for side in sides for w in side.values())
        }
        engines = [] if args.router else servers.values()
        warnings = _patch_set_warnings({e.name: e.patch_set() for e in engines})
        for side in sides:
            used = [servers[where] for where in side.values()]
            for server in used:
                server.deadline = time.monotonic() + args.timeout
            found = proof(*used, plan, progress.update)
            names = {role: server.address for role, server in zip(side, used)}
            checks += (asdict(check) | names for check in found)
            if len(sides) > 1:
                lines.append(f"From {' to '.join(names.values())}:")
            rows = [(check.name, check.result, check.detail) for check in found]
            lines.append(table(("Check", "Result", ""), rows))

    results = {check["result"] for check in checks}
    status, verdict = 0, f"{every} works"
    if FAIL in results:
        status, verdict = 1, f"{one} does not work"
    elif UNKNOWN in results:
        status, verdict = EXIT_UNKNOWN, f"{one} is not proved"
    seconds = round(time.monotonic() - start, 1)
    lines += (f"Warning: {warning}" for warning in warnings)
    document = {"model": used[-1].model, "checks": checks, "warnings": warnings}
    text = "\n".join([*lines, f"{verdict} ({seconds} s)."])
    return status, document | {"seconds": seconds}, text
