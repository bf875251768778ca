"""What `stagewise check --model` says of a pair of layouts."""

import argparse
import string
from dataclasses import asdict
from typing import Any

from stagewise.check.models import census
from stagewise.check.models.caches import AFTER_0_10
from stagewise.check.models.capacity import GIB, RESERVE, USABLE, Stages, estimate
from stagewise.check.models.dtypes import ITEM_BYTES
from stagewise.check.models.model import Model, read_model
from stagewise.check.models.pair import Layout, advise_block_size, plan_pair
from stagewise.check.models.weights import read_weights
from stagewise.check.release import Release
from stagewise.display import table
from stagewise.errors import StagewiseError
from stagewise.series import default_home, load_series, supported_versions

# By release, the variables without which NIXL refuses a model with Mamba state.
_STATE_NEEDS = {"0.35.0": ["VLLM_SSM_CONV_STATE_LAYOUT=DS"]}
_PROMPT_TOKENS = 10_000
_ASSUMED = (
    f"This assumes that an engine uses {USABLE:.0%} of each GPU, of which "
    f"{RESERVE / GIB:g} GiB go to activations, and that TP splits the weights evenly, "
    "as the files store them. A window counts as full attention, and Mamba state is "
    "left out."
)


def check_pair(args: argparse.Namespace) -> tuple[int, dict[str, Any], str]:
    """Returns the exit status, the JSON document and the text."""
    home, release = default_home(), Release(args.vllm, is_stock=False)
    version = load_series(home, release.version or release.like).version
    sides = {
        "prefill": Layout.parse(*args.prefill),
        "decode": Layout.parse(*args.decode),
    }
    model, item_bytes = read_model(args.model), ITEM_BYTES.get(args.kv_cache_dtype, 0)
    document: dict[str, Any] = {"vllm": version, "supported": False, "reason": None}
    reason = model.why_unknown(is_newest=version == supported_versions(home)[-1])
    if not reason and release.is_old and model.config.model_type in AFTER_0_10:
        reason = "This model type is newer than that release."
    if not reason and not item_bytes:
        reason = f"No test has moved pages of the dtype {args.kv_cache_dtype}."
    if not reason and args.gpu_memory and not model.is_sized:
        reason = "The size of its KV, and so what fits, cannot be told from its files."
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

    only = " vLLM allows this model only a pull." * model.has_limit(census.PULL_ONLY)
    if not model.is_sized:
        text = (
            f"Supported on patched vLLM {version}.{only} The size of its KV cannot be "
            "told from its config.json, so there is no estimate of memory or time."
        )
        document |= {"supported": True, "verdict": "supported", "needs": []}
        unknown = "advice", "bytes_per_token", "capacity", "seconds_per_10000_tokens"
        return 0, document | dict.fromkeys(unknown) | {"reads": []}, text

    capacities: dict[str, Any] = {}
    on_memory = ["Add --gpu-memory to see whether the weights fit."]
    if args.gpu_memory:
        capacities, on_memory = _capacities(args, model, sides, item_bytes)
    document["capacity"] = capacities or None
    if too_small := [name for name in capacities if not capacities[name]["fits"]]:
        reason = (
            f"The {too_small[0]} layout leaves no room for KV on GPUs of "
            f"{args.gpu_memory:g} GiB. Raise its TP or PP size."
        )
        text = "\n".join(
            [f"Not supported on patched vLLM {version}. {reason}", *on_memory]
        )
        return 1, document | {"verdict": "unsupported", "reason": reason}, text

    total = sum(read.bytes_per_token for read in reads)
    lines = [f"Supported on patched vLLM {version}.{only} The stage of each layer:", ""]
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
    seconds = args.link and 8 * total * _PROMPT_TOKENS / (args.link * 1e9)
    if seconds:
        lines.append(
            f"The KV of {_PROMPT_TOKENS:,} tokens takes at least {seconds:.3g} s at "
            f"{args.link:g} Gbit/s."
        )
    lines += on_memory
    document |= {"seconds_per_10000_tokens": seconds}
    document |= {"advice": advice, "supported": True, "verdict": "supported"}
    document |= {"bytes_per_token": total, "needs": needs}
    return 0, document | {"reads": [asdict(read) for read in reads]}, "\n".join(lines)


def _capacities(
    args: argparse.Namespace, model: Model, sides: dict[str, Layout], item_bytes: int
) -> tuple[dict[str, Any], list[str]]:
    """Each side's, for the JSON and as text."""
    count = len(model.layers)
    weights, found = read_weights(args.model, count), {}
    if args.mtp and not weights.draft_layers:
        raise StagewiseError(
            "bad-model", f"{args.model} has no MTP layers. Leave out --mtp."
        )
    rows, hints = [], []
    for name, layout in sides.items():
        stages = Stages(model, weights, layout.tp, item_bytes, args.mtp)
        held = estimate(stages, layout, count, args.gpu_memory * GIB)
        found[name] = asdict(held)
        tokens = "any number" if held.tokens is None else f"{held.tokens:,}"
        rows.append((name, f"{held.weight_bytes / GIB:.1f}", tokens))
        if held.better_partition:
            partition = ",".join(map(str, held.better_partition))
            hints.append(
                f"With VLLM_PP_LAYER_PARTITION={partition}, the {name} engine would "
                f"hold {held.better_tokens:,} tokens."
            )
    header = "Engine", "GiB of weights on a GPU", "Tokens of KV"
    return found, ["", table(header, rows), *hints, _ASSUMED]


def _spans(layers: list[int]) -> str:
    starts = [i for i in layers if i - 1 not in layers]
    ends = [i for i in layers if i + 1 not in layers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends))
