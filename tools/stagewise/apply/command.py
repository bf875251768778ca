"""`stagewise apply`: its arguments and its output."""

import argparse
from typing import Any

from stagewise.apply import applier
from stagewise.apply.plan import ABSENT, CONFLICTING, UPSTREAM
from stagewise.apply.tree import Tree
from stagewise.series import default_home

EXIT_NOT_APPLIED = 3

SUMMARY = "patch a vLLM tree, inspect it or restore it"
EPILOG = """\
examples:
  stagewise apply                        patch this Python's vLLM
  stagewise apply --status --json        compare "digest" between nodes
  stagewise apply ~/vllm --vllm 0.36.0   patch a checkout between releases
  stagewise apply --only pp-kv-grouping  one fix, with what it requires

exit status: 0 done; 1 refused, or --status found a conflict; 2 wrong usage;
3 --status found that the tree does not hold this patch set"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a checkout, an unpacked sdist, a site-packages folder or the vllm "
        "folder (default: this Python's vLLM)",
    )
    actions = parser.add_mutually_exclusive_group()
    for action, description in [
        ("dry-run", "do every check and list the files, but write nothing"),
        ("status", "show where each patch stands, and the digest of the set"),
        ("revert", "restore the original files and remove the added ones"),
    ]:
        actions.add_argument(
            f"--{action}",
            dest="action",
            action="store_const",
            const=action,
            help=description,
        )
    parser.set_defaults(action="apply")
    parser.add_argument(
        "--vllm",
        metavar="VERSION",
        help="use the patches for this release, whatever the tree's own version",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="PATCH",
        help="use just these patches, and those that they require; give PATH first",
    )


def run(args: argparse.Namespace) -> tuple[int, dict[str, Any], str]:
    """Run the command. Returns its exit status, JSON document and text."""
    tree = Tree.locate(args.path)
    if args.action == "revert" and args.only:
        raise argparse.ArgumentError(
            None, "--revert takes out all patches. To keep some, apply with --only"
        )
    if args.action == "revert":
        outcome = applier.revert(tree)
    else:
        series = applier.choose_series(default_home(), tree, args.vllm)
        if args.only:
            series = series.only(args.only)
        if args.action == "status":
            outcome = applier.status(tree, series)
        else:
            outcome = applier.apply(tree, series, dry_run=args.action == "dry-run")
    document = {
        "action": args.action,
        "path": str(tree.package),
        "vllm_version": tree.version,
        "series": outcome.series.version if outcome.series else None,
        "series_digest": outcome.series.digest if outcome.series else None,
        "digest": outcome.digest,
        "patches": [
            {
                "name": state.patch.name,
                "subject": state.patch.message.subject,
                "state": state.state,
                "reason": state.reason,
            }
            for state in outcome.states
        ],
        "files": outcome.files,
        "notes": outcome.notes,
    }
    return _exit_status(document), document, _text(document)


def _exit_status(document: dict[str, Any]) -> int:
    if document["action"] != "status":
        return 0
    states = {patch["state"] for patch in document["patches"]}
    if CONFLICTING in states:
        return 1
    stale = ABSENT in states or document["digest"] != document["series_digest"]
    return EXIT_NOT_APPLIED if stale else 0


def _text(document: dict[str, Any]) -> str:
    action, files = document["action"], document["files"]
    version = document["vllm_version"] or "of unknown version"
    lines = [f"vLLM {version} at {document['path']}"]
    for patch in document["patches"]:
        state = "already upstream" if patch["state"] == UPSTREAM else patch["state"]
        reason = f": {patch['reason']}" if patch["reason"] else ""
        lines.append(f"  {state:<17}{patch['name']}{reason}")
    lines += document["notes"]
    if action == "status":
        lines.append(f"Patch set digest: {document['digest'] or 'none'}")
    elif not files:
        lines.append("Nothing to change.")
    elif action == "dry-run":
        lines += [f"Would change {len(files)} file(s):", *(f"  {f}" for f in files)]
    else:
        lines.append(f"Changed {len(files)} file(s). Restart any running engine.")
    if action == "apply":
        lines.append(f"Patch set digest: {document['digest']}")
    return "\n".join(lines)
