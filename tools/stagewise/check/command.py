"""`stagewise check`: its arguments and its output."""

import argparse
import re
import string
from dataclasses import asdict
from typing import Any

from stagewise.check.models.dtypes import DTYPES, ITEM_BYTES
from stagewise.errors import StagewiseError
from stagewise.series import default_home

SUMMARY = "find faults in manifests and scripts, or plan a prefill and decode pair"
EPILOG = """\
examples:
  stagewise check deploy/kubernetes/*.yaml
  helm template . | stagewise check - --vllm 0.36.0
  stagewise check --model ./Llama-3.1-70B --prefill 2x2 --decode 1x3

exit status: 0 no errors; 1 an error was found, the pair is not known to be supported,
or the input cannot be read; 2 wrong usage"""

# By release, the variables without which NIXL refuses a model with Mamba state.
_STATE_NEEDS = {"0.35.0": ["VLLM_SSM_CONV_STATE_LAYOUT=DS"]}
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
    if args.files and not (args.prefill or args.decode):
        return _check_files(args)
    if args.model and args.prefill and args.decode and not args.files:
        return _check_pair(args)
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


def _check_pair(args: argparse.Namespace) -> _Result:
    from stagewise.check.models.caches import AFTER_0_10
    from stagewise.check.models.model import read_model
    from stagewise.check.models.pair import Layout, advise_block_size, plan_pair
    from stagewise.check.release import Release
    from stagewise.display import table
    from stagewise.series import load_series

    home, release = default_home(), Release(args.vllm, is_stock=False)
    version = load_series(home, release.version or release.like).version
    sides = {
        "prefill": Layout.parse(*args.prefill),
        "decode": Layout.parse(*args.decode),
    }
    model, item_bytes = read_model(args.model), ITEM_BYTES.get(args.kv_cache_dtype, 0)
    document: dict[str, Any] = {"vllm": version, "supported": False, "reason": None}
    reason = model.why_unknown
    if not reason and release.is_old and model.config.model_type in AFTER_0_10:
        reason = "This model type is newer than that release."
    if not reason and not item_bytes:
        reason = f"No test has moved pages of the dtype {args.kv_cache_dtype}."
    if reason:
        text = (
            f"Unknown on patched vLLM {version}. {reason} Start both engines, and run "
            "`stagewise verify` on them."
        )
        return 1, document | {"verdict": "unknown", "reason": reason}, text
    try:
        prefill, decode = sides.values()
        reads = plan_pair(
            home, release.is_old, model, prefill, decode, item_bytes, version
        )
    except ValueError as error:
        text = f"Not supported on patched vLLM {version}. {error}"
        return 1, document | {"verdict": "unsupported", "reason": str(error)}, text

    total = sum(read.bytes_per_token for read in reads)
    lines = [f"Supported on patched vLLM {version}. The stage of each layer:", ""]
    digits = string.digits + string.ascii_lowercase
    for name, layout in sides.items():
        stages = layout.stages(len(model.layers))
        bar = "".join(digits[i % len(digits)] * len(s) for i, s in enumerate(stages))
        lines.append(f"  {name:<9}{bar}")
    rows = [
        (r.decode_stage, r.prefill_stage, _spans(r.layers), f"{r.bytes_per_token:,}")
        for r in reads
    ]
    header = "Decode stage", "Reads prefill stage", "Layers", "Bytes per token"
    lines += "", table(header, [*rows, ("all", "", "", f"{total:,}")])
    if model.has_state:
        lines.append("Mamba state moves too, once for each request.")
    needs = _STATE_NEEDS.get(version, []) if model.has_state else []
    lines += (
        f"Set {setting} on both engines, or they do not start." for setting in needs
    )
    if model.has_window and not release.is_old:
        lines.append("Layers with a window send only the tokens inside it.")
    advice = None
    if not release.is_old:
        advice = advise_block_size(home, model, prefill, decode, item_bytes)
    lines += [advice] if advice else []
    document |= {"advice": advice, "supported": True, "verdict": "supported"}
    document |= {"bytes_per_token": total, "needs": needs}
    return 0, document | {"reads": [asdict(read) for read in reads]}, "\n".join(lines)


def _spans(layers: list[int]) -> str:
    starts = [i for i in layers if i - 1 not in layers]
    ends = [i for i in layers if i + 1 not in layers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends))
