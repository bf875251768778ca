"""`stagewise rebase`: its arguments and its output."""

import argparse
import shlex
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.series import default_home, load_series, supported_versions

EXIT_CONFLICTS = 3

SUMMARY = "carry a series to another vLLM release"
EPILOG = """\
examples:
  stagewise rebase --onto 0.37.0
  stagewise rebase --onto latest --out next --json

exit status: 0 it merges; 1 it could not be tried; 2 wrong usage; 3 a patch conflicts,
or uses a name that is gone"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("--onto", required=True, metavar="VERSION", help="a release, or latest")
    add("--vllm", metavar="VERSION", help="the series to carry (default: the newest)")
    add("--out", type=Path, metavar="DIR", help="the git tree (default: work-VERSION)")
    for flag, which in [("--source", "series'"), ("--onto-source", "other release's")]:
        add(flag, type=Path, metavar="SDIST", help=f"the {which}, not to download it")


def run(args: argparse.Namespace) -> tuple[int, dict[str, Any], str]:
    """Run the command. Returns its exit status, JSON document and text."""
    from stagewise.display import table
    from stagewise.maintain import rebase, sdist, workbench
    from stagewise.maintain.git import git

    home = default_home()
    version = load_series(home, args.vllm or supported_versions(home)[-1]).version
    folder = args.out or Path(f"work-{args.onto.replace('/', '-')}")
    workbench.require_empty(folder)
    with tempfile.TemporaryDirectory() as scratch:
        new = None if args.onto_source else sdist.download(args.onto, Path(scratch))
        old = None if args.source else sdist.download(version, Path(scratch))
        pin = home / "patches" / version / "upstream.sha256"
        if old and pin.exists() and pin.read_text().split() != old.pin.split():
            raise StagewiseError(
                "bad-source",
                f"the downloaded vLLM {version} is not the one pinned in {pin}. Pass "
                "the right sdist with --source.",
            )
        source, target = (
            old.file if old else args.source,
            new.file if new else args.onto_source,
        )
        onto, carried = rebase.rebase(home, version, source, target, folder)
    if new:
        git(folder, "config", "stagewise.sdist", new.pin)

    names = {rebase.UPSTREAM: "already upstream", rebase.CONFLICT: "in conflict"}
    rows = [
        (
            c.name,
            names.get(c.state, c.state),
            str(c.regions or ""),
            ", ".join(Path(f).name for f in c.files),
        )
        for c in carried
    ]
    conflicts = [each.name for each in carried if each.state == rebase.CONFLICT]
    regions = sum(each.regions for each in carried)
    lines = [table(("Patch", f"On {onto}", "Regions", "Files"), rows), ""]
    gone = [f"  {each.name}: {name}" for each in carried for name in each.gone]
    if gone:
        lines += f"Imported or overridden, but gone from {onto}:", *gone, ""
    if conflicts:
        lines.append(
            f"{len(conflicts)} of {len(carried)} patches conflict, in {regions} "
            f"region(s). {folder} is stopped at {conflicts[0]}: resolve it, `git add` "
            "the files, and `git rebase --continue`."
        )
    lines.append(
        f"`stagewise export {shlex.quote(str(folder))}` then writes patches/{onto}. A "
        "merge proves nothing: run the tests."
    )
    document = {
        "path": str(folder),
        "series": version,
        "onto": onto,
        "regions": regions,
    }
    patches = [asdict(each) for each in carried]
    status = EXIT_CONFLICTS if conflicts or gone else 0
    return status, document | {"patches": patches}, "\n".join(lines)
