"""`stagewise check`: its arguments and its output."""

import argparse
import re
from dataclasses import asdict
from typing import Any

from stagewise.arguments import positive
from stagewise.check.models.dtypes import DTYPES
from stagewise.errors import StagewiseError

SUMMARY = "find faults in manifests and scripts, or plan a prefill and decode pair"
EPILOG = """\
examples:
  stagewise check deploy/kubernetes/*.yaml
  helm template . | stagewise check - --vllm 0.36.0
  stagewise check --model ./Llama-3.1-70B --prefill 2x2 --decode 1x3 --gpu-memory 80

exit status: 0 no errors; 1 an error was found, the pair is not known to be supported,
or the input cannot be read; 2 wrong usage"""

_Result = tuple[int, dict[str, Any], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="a Kubernetes manifest, a Compose file, a shell or Slurm script, or - for "
        "standard input",
    )
    add("--vllm", metavar="VERSION", help="the release (default: the image's tag)")
    add("--strict", action="store_true", help="let warnings fail the command too")
    add(
        "--model",
        help="a model's folder, config.json or name on the hub; with FILE, "
        "partitions are checked against its layers",
    )
    for side in ("prefill", "decode"):
        add(
            f"--{side}",
            action="append",
            metavar="TPxPP",
            help="a layout, such as 2x2, 1x3:10,12,10, or 1x2x8 with DP 8",
        )
    add(
        "--kv-cache-dtype",
        choices=DTYPES,
        metavar="DTYPE",
        default="auto",
        help="as for vllm serve (default: auto, 16 bits)",
    )
    add(
        "--gpu-memory",
        type=positive,
        metavar="GIB",
        help="of one GPU: estimate whether each layout fits, and how much KV it holds",
    )
    add("--mtp", action="store_true", help="count the checkpoint's MTP layers in that")
    add(
        "--link",
        type=positive,
        metavar="GBIT_S",
        help="the speed between the engines: estimate how long a prompt's KV takes",
    )


def run(args: argparse.Namespace) -> _Result:
    """Run the command. Returns its exit status, JSON document and text."""
    if args.vllm is not None:
        if not (match := re.match(r"v?(\d+\.\d+\.\d+)", args.vllm)):
            raise StagewiseError(
                "bad-version", f"{args.vllm!r} is not a release. Write it as 0.36.0."
            )
        args.vllm = match[1]
    if len(args.prefill or ()) > 1 or len(args.decode or ()) > 1:
        raise argparse.ArgumentError(
            None, "give --prefill and --decode once each; run it again for another pair"
        )
    if args.mtp and not args.gpu_memory:
        raise argparse.ArgumentError(None, "--mtp needs --gpu-memory")
    if args.files and not (args.prefill or args.decode or args.gpu_memory or args.link):
        return _check_files(args)
    if args.model and args.prefill and args.decode and not args.files:
        from stagewise.check.pair_report import check_pair

        return check_pair(args)
    raise argparse.ArgumentError(
        None, "give either FILE, or all of --model, --prefill and --decode"
    )


def _check_files(args: argparse.Namespace) -> _Result:
    from stagewise.check.manifests import check_manifests
    from stagewise.check.models.model import read_model

    model = read_model(args.model) if args.model else None
    layers = len(model.layers) if model and model.layers else None
    engines, findings = check_manifests(args.files, args.vllm, layers, model)
    errors = sum(each.severity == "error" for each in findings)
    lines = [
        f"{f.file}:{f.line}: {f.severity}: {f.cause} [{f.code}]\n    {f.cure}"
        for f in findings
    ]
    lines.append(
        f"{len(engines)} vLLM command(s), {errors} error(s), "
        f"{len(findings) - errors} warning(s)."
    )
    document = {
        "engines": [
            {
                "file": engine.start.node.source.name,
                "line": engine.start.line(),
                "vllm": engine.container.release.version,
                "tp": engine.tp,
                "pp": engine.pp,
                "role": engine.role,
            }
            for engine in engines
        ],
        "findings": [asdict(each) for each in findings],
    }
    return int(bool(errors or (args.strict and findings))), document, "\n".join(lines)
