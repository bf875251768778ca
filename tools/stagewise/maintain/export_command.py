"""`stagewise export`: writes a series for upstream, or commits back to the series."""

import argparse
from pathlib import Path
from typing import Any

from stagewise.series import default_home, load_series, supported_versions

SUMMARY = "write patches for upstream, or the commits of `stagewise edit` to patches/"
EPILOG = """\
examples:
  stagewise export --vllm 0.36.0 --out prs pp-kv-grouping    for `git am -k prs/*.patch`
  stagewise export work            write the commits in work/ to patches/ and overlay/
  stagewise export work --check    exit with 1 if those files are stale

exit status: 0 done; 1 refused, or --check found stale files; 2 wrong usage"""

_Result = tuple[int, dict[str, Any], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="PATCH|FOLDER",
        help="with --out, patches (default: all that are for upstream); without, the "
        "folder that `stagewise edit` created",
    )
    add("--out", type=Path, metavar="DIR", help="write numbered patches and texts here")
    add(
        "--vllm", metavar="VERSION", help="with --out, the series (default: the newest)"
    )
    add("--check", action="store_true", help="list the stale files and write nothing")


def run(args: argparse.Namespace) -> _Result:
    """Run the command. Returns its exit status, JSON document and text."""
    if args.out and not args.check:
        return _for_upstream(args)
    if args.out or args.vllm or len(args.names) != 1:
        raise argparse.ArgumentError(None, "give either --out DIR, or one FOLDER")
    from stagewise.maintain import workbench

    stale = workbench.export(default_home(), Path(args.names[0]), check=args.check)
    verb = "stale" if args.check else "updated"
    text = "\n".join(f"{verb}: {path}" for path in stale) or "Up to date."
    return int(args.check and bool(stale)), {"files": stale}, text


def _for_upstream(args: argparse.Namespace) -> _Result:
    from stagewise.maintain import sending, upstream

    home = default_home()
    version = (args.vllm or supported_versions(home)[-1]).removeprefix("v")
    series = load_series(home, version)
    patches = upstream.select(series, args.names)
    notes = sending.notes(home, series, patches)
    files = [str(file) for file in upstream.write(series, patches, args.out, notes)]
    names = [patch.name for patch in patches]
    text = (
        f"{args.out} holds {len(names)} patch(es) for `git am -k` on vLLM {version}, "
        "each with its pull request's text. None is signed off: that is for "
        f"whoever has read it. Start with {' and '.join(notes)}."
    )
    document = {"series": version, "patches": names, "files": files}
    document["notes"] = [str(args.out / name) for name in notes]
    return 0, document, "\n".join([*files[::2], text])
