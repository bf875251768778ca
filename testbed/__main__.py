"""The testbed's commands. Each sets up whatever it needs."""

import argparse
import sys
from pathlib import Path

from stagewise.errors import StagewiseError
from testbed import cuda
from testbed.gpu import bundle, rehearsal
from testbed.maintain import (
    line_coverage,
    overlay_types,
    patch_index,
    pins,
    release,
    tiers,
)
from testbed.setup import libfabric, provision, sandbox, trees
from testbed.setup.cache import SetupError
from testbed.store import guest_files


def _run(args):
    provision.router()
    tree = provision.stock_tree() if args.stock else trees.patched_tree(args.without)
    if args.cuda:
        return sandbox.isolated(
            args.command, cuda.environment(sandbox.environment(tree))
        )
    return sandbox.run(args.command, tree, triton=args.triton)


def _demo(args):
    from testbed import demo

    command = ["python", "-m", demo.__name__, *demo.download_model()]
    return sandbox.run(command, trees.patched_tree())


def _guest(args):
    guest_files.prepare()


def main():
    parser = argparse.ArgumentParser("python -m testbed", description=__doc__)
    commands = parser.add_subparsers(required=True)
    run = commands.add_parser("run", help="run a command against the patched vLLM")
    run.add_argument("--stock", action="store_true", help="against stock vLLM instead")
    run.add_argument("--triton", action="store_true", help="with Triton's interpreter")
    run.add_argument("--cuda", action="store_true", help="on the fake CUDA's GPUs")
    run.add_argument(
        "--without",
        action="append",
        default=[],
        choices=[p.stem for p in trees.CHECKOUT.glob("patches/*/*.patch")],
        metavar="PATCH",
        help="leave out a patch and those that require it",
    )
    run.add_argument("command", nargs=argparse.PARSER)
    run.set_defaults(action=_run)
    each = commands.add_parser("tiers", help="run make's targets, and time them")
    each.add_argument("--full", action="store_true", help="with slow tests; it resumes")
    each.add_argument("targets", nargs="+")
    each.set_defaults(action=lambda args: tiers.run(args.targets, is_full=args.full))
    pack = commands.add_parser("gpu-bundle", help="pack what `make test-gpu` needs")
    pack.add_argument("file", type=Path)
    pack.set_defaults(action=lambda args: bundle.build(args.file))
    play = commands.add_parser("gpu-rehearsal", help="run a bundle on the fake CUDA")
    play.add_argument("file", type=Path)
    play.add_argument("args", nargs=argparse.REMAINDER)
    play.set_defaults(action=lambda args: rehearsal.run(args.file, args.args))
    lines = commands.add_parser("coverage", help="list the lines that no test executes")
    lines.add_argument("--add", action="store_true", help="to the last run's lines")
    lines.add_argument("targets", nargs="+")
    lines.set_defaults(action=lambda args: line_coverage.run(args.targets, args.add))
    for name, description, action in [
        ("demo", "serve a model as prefill and decode", _demo),
        (
            "source",
            "print the path of vLLM's sdist",
            lambda _: print(provision.source()),
        ),
        (
            "python",
            "get the Python of vLLM's official image",
            lambda _: print(provision.image_python()),
        ),
        (
            "libfabric",
            "fetch it, for NIXL's backend",
            lambda _: print(libfabric.libraries()),
        ),
        (
            "front-ends",
            "fetch Dynamo, Ray Serve, smg and Kubernetes",
            lambda _: print(*provision.front_ends(), sep="\n"),
        ),
        ("guest", "fetch what InfiniStore's guest needs", _guest),
        ("types", "type-check overlay/ against vLLM", lambda _: overlay_types.check()),
        ("index", "write docs/patch-index.md", lambda _: patch_index.write()),
        ("pin", "record a sealed series' hashes", lambda _: pins.write()),
        ("release", "add what a new release needs", lambda _: release.add()),
        ("lock", "compile requirements/*.in", lambda _: provision.lock()),
    ]:
        commands.add_parser(name, help=description).set_defaults(action=action)
    args = parser.parse_args()
    try:
        return args.action(args)
    except (SetupError, StagewiseError) as error:
        return f"testbed: error: {error}"
    except KeyboardInterrupt:
        return 130


sys.exit(main())
