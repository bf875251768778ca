"""Whether a model's KV can move between two layouts, by the engine's own rules."""

import functools
import itertools
import math
import re
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.check.models import census
from stagewise.check.models.caches import kv_heads
from stagewise.check.models.model import STATE, Model
from stagewise.errors import StagewiseError
from stagewise.series import overlay_folder

_KV_TRANSFER = "vllm/distributed/kv_transfer"
# vLLM's default on a GPU.
DEFAULT_BLOCK_SIZE = 64


@dataclass(frozen=True)
class Layout:
    """Tensor and pipeline parallel sizes, and the layers per stage if chosen."""

    tp: int
    pp: int
    partition: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """Read `TPxPP` or `TPxPPxDP`, and after a colon the layers of each stage.

        Each data parallel rank is an engine of its own, so DP changes no plan.
        """
        size = r"([1-9]\d{0,3})"
        sizes = rf"{size}[xX×]{size}(?:[xX×]{size})?"
        pattern = rf"{sizes}(?::(\d{{1,5}}(?:,\d{{1,5}})*))?"
        if not (match := re.fullmatch(pattern, "".join(text.split()))):
            raise StagewiseError(
                "bad-layout",
                f"{text!r} is not a layout. Write TPxPP or TPxPPxDP, such as 2x2, or "
                "add the layers of each stage: 1x3:10,12,10.",
            )
        counts = tuple(map(int, match[4].split(","))) if match[4] else ()
        return cls(int(match[1]), int(match[2]), counts)

    def stages(self, layers: int) -> list[range]:
        """Each stage's layers. vLLM gives spare ones to the stages before the last."""
        even, spare = divmod(layers, self.pp)
        counts = self.partition or [
            even + (self.pp - 1 - spare <= i < self.pp - 1) for i in range(self.pp)
        ]
        if len(counts) != self.pp or sum(counts) != layers:
            raise ValueError(
                f"The partition {','.join(map(str, counts))} does not give {self.pp} "
                f"stages {layers} layers in all."
            )
        bounds = [0, *itertools.accumulate(counts)]
        return [range(start, end) for start, end in itertools.pairwise(bounds)]


@dataclass(frozen=True)
class Read:
    """What all ranks of a decode stage read from one prefill stage."""

    decode_stage: int
    prefill_stage: int
    layers: list[int]
    bytes_per_token: int


@functools.cache
def engine_function(home: Path, is_old: bool, module: str, function: str) -> Any:
    """A function of the patched engine, from a module that needs no vLLM."""
    folder = overlay_folder(home, "0.10.2") if is_old else home / "overlay"
    return runpy.run_path(str(folder / _KV_TRANSFER / f"{module}.py"))[function]


def plan_pair(
    home: Path,
    is_old: bool,
    model: Model,
    prefill: Layout,
    decode: Layout,
    item_bytes: int,
    version: str | None = None,
) -> list[Read]:
    """Every read, in the order of the decode stages. `version` is the series'.

    Raises:
        ValueError: If the engines would refuse this pair. The message says why.
    """

    def engine(module: str, function: str) -> Any:
        return engine_function(home, is_old, module, function)

    caches = [
        model.caches(layer) if model.is_sized else []
        for layer in range(len(model.layers))
    ]
    heads = {cache.heads for layer in caches for cache in layer}
    counts = sorted(heads or {1 if model.is_sized else kv_heads(model.config)})
    for tp in (prefill.tp, decode.tp):
        sizes = [each for each in model.split_over_ranks.items() if each[1] % tp]
        sizes += [("its KV heads", n) for n in counts if max(tp, n) % min(tp, n)]
        if sizes:
            name, size = sizes[0]
            raise ValueError(
                f"TP {tp} cannot split {size} ({name}). Choose a TP that divides it."
            )
    if prefill.tp != decode.tp and model.has_limit(census.ONE_TP):
        raise ValueError("Its caches depend on the TP size. Use one on both sides.")
    for side in (prefill, decode):
        _check_stages(model, side)
        if model.split_over_workers % (side.tp * side.pp):
            raise ValueError(
                f"It starts only if TP x PP divides {model.split_over_workers}."
            )
    if is_old:
        if model.has_state:
            raise ValueError(
                "On 0.10.2 a model with Mamba layers cannot use a connector."
            )
        rule = engine("kv_connector/v1/nixl_peer_check", "check_decode_tp")
        rule(decode.tp, prefill.tp, counts[0])
    elif version == "0.35.0":
        # Later series pair any two sizes, unless the peer is stock.
        engine("layouts/layout_rules", "check_tp_sizes")(decode.tp, prefill.tp)
        _check_on_0_35(model, prefill, decode)

    sources, targets = (
        [
            {i for i in stage if caches[i] or model.layers[i] == STATE}
            for stage in stages
        ]
        for stages in (side.stages(len(model.layers)) for side in (prefill, decode))
    )
    module = "stage_overlap" if is_old else "layouts/stage_overlap"
    overlapping = engine(module, "overlapping_stages")
    reads = []
    for target, wanted in enumerate(targets):
        for source in overlapping(wanted, sources):
            layers = sorted(wanted & sources[source])
            read = [cache for layer in layers for cache in caches[layer]]
            size = sum(each.bytes_per_token(decode.tp, item_bytes) for each in read)
            reads.append(Read(target, source, layers, round(size)))
    return reads


def advise_block_size(
    home: Path, model: Model, prefill: Layout, decode: Layout, item_bytes: int
) -> str | None:
    """What the engine's log would say of vLLM's default block size, if anything."""
    if model.has_state or model.has_window:
        return None
    pieces = []
    for cache in (c for i in range(len(model.layers)) for c in model.caches(i)):
        heads = {max(cache.heads // side.tp, 1) for side in (prefill, decode)}
        if len(heads) > 1:
            head_bytes = cache.bytes_per_token(1, item_bytes) / cache.heads
            pieces.append(round(DEFAULT_BLOCK_SIZE * math.gcd(*heads) * head_bytes))
    advise = engine_function(home, False, "layouts/piece_sizes", "block_size_advice")
    return advise(DEFAULT_BLOCK_SIZE, min(pieces)) if pieces else None


def _check_stages(model: Model, layout: Layout) -> None:
    if layout.pp > 1 and (name := model.without_stages):
        raise ValueError(f"vLLM cannot run {name} with pipeline stages. Use PP 1.")
    count = len(model.layers)
    ends = [stage.stop for stage in layout.stages(count)]
    if not (cut := [tie for tie in model.ties if any(map(tie.is_cut_by, ends))]):
        return
    free = [end for end in range(1, count) if model.may_end_a_stage(end)]
    cure = f"Use at most PP {len(free) + 1}."
    if layout.pp - 1 <= len(free):
        partition = ",".join(map(str, _most_even(free, count, layout.pp)))
        cure = (
            f"Set VLLM_PP_LAYER_PARTITION={partition}, which is the layout "
            f"{layout.tp}x{layout.pp}:{partition}."
        )
    first, last, what = cut[0]
    raise ValueError(
        f"Layers {first} to {last} {what}, so they must lie on one stage. {cure}"
    )


def _most_even(free: list[int], count: int, pp: int) -> list[int]:
    """The layers of each stage, where stages can end only after the `free` counts."""
    ends: list[int] = []
    for left in range(pp, 1, -1):
        start = ends[-1] if ends else 0
        later = [end for end in free if end > start]
        choices = later[: len(later) - (left - 2)]
        # What cannot be parted at the end is one stage's, so the others share the rest.
        share = min((count - start) / left, (later[-1] - start) / (left - 1))
        ends.append(min(choices, key=lambda end: abs(end - start - share)))
    return [b - a for a, b in itertools.pairwise([0, *ends, count])]


def _check_on_0_35(model: Model, prefill: Layout, decode: Layout) -> None:
    if model.is_only_packed and max(prefill.pp, decode.pp) > 1:
        raise ValueError(
            "This model allows only packed layouts, with which NIXL refuses stages. "
            "Use PP 1, or vLLM 0.36.0."
        )
    follows_tp = model.has_state or model.config.model_type == "gemma4_text"
    if follows_tp and prefill.tp != decode.tp:
        raise ValueError(
            "This model's block sizes follow from TP, and unequal ones do not pair. "
            "Use one TP size on both sides, or vLLM 0.36.0."
        )
