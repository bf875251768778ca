"""Faults of an engine's connector, and between prefill and decode engines."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stagewise.check.findings import Finding, Word, finding
from stagewise.check.models.dtypes import ITEM_BYTES
from stagewise.check.models.model import Model
from stagewise.check.models.pair import engine_function
from stagewise.check.readers.engines import Engine
from stagewise.series import default_home

_PULL, _PUSH = "NixlConnector", "NixlPushConnector"
_MODES = {_PULL: "pulls", "NixlPullConnector": "pulls", _PUSH: "pushes"}
_PACKED = ("BLHNC", "BLNHC", "BHLNC")
_DCP = "--decode-context-parallel-size"
_DRAFT = "--speculative-config"
_STATE_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"
_UPGRADE = "or use the stagewise image for 0.36.0 on both engines"
# The flags in NIXL's compatibility hash, with their defaults.
_HASHED = {"--kv-cache-dtype": "auto", "--dtype": "auto"}


def _pairs_anything(engine: Engine) -> bool:
    """Whether it may have the patches for any TP sizes, blocks and layouts."""
    release = engine.container.release
    return not release.is_stock and release.like not in ("0.10.2", "0.35.0")


def check_connector(engine: Engine, model: Model | None) -> Iterator[Finding]:
    """What stops an engine's NIXL connector whatever its peer is."""
    release = engine.container.release
    names = [_PULL] if release.is_old else [*_MODES]
    for at, config in engine.connectors:
        name = str(config["kv_connector"])[:80]
        close = difflib.get_close_matches(
            name.title(), [n.title() for n in _MODES], 1, 0.85
        )
        if close and name not in names and not config.get("kv_connector_module_path"):
            cause = f"vLLM {release.like} has no connector named {name}."
            cure = f"Write {' or '.join(n for n in (_PULL, _PUSH) if n in names)}."
            certain = release.is_exact or name not in _MODES
            yield finding(at, certain, "unknown-connector", cause, cure)
    yield from _check_weights_id(engine)
    if not (nixl := engine.connector("Nixl")):
        return
    at, config = nixl
    if (
        config.get("engine_id")
        and engine.workload.replicas > 1
        and engine.role != "decode"
    ):
        is_fixed = "$" not in str(config["engine_id"])
        if is_fixed and (release.is_stock or release.like == "0.35.0"):
            cause = "All replicas have one engine_id, so decoders take one for another."
            certain = engine.role == "prefill" and release.is_exact
            yield finding(at, certain, "shared-engine-id", cause, "Remove engine_id.")
    if _pairs_anything(engine) or release.is_old:
        return
    if model and model.has_state and release.like == "0.35.0":
        given = engine.command.env.get(_STATE_LAYOUT)
        if not given or (given.known and given.text != "DS"):
            cause = "With NIXL, vLLM 0.35.0 does not start a Mamba model by default."
            certain = release.is_exact and not engine.container.may_have_more_env
            cure = f"Set {_STATE_LAYOUT}=DS on both engines."
            yield finding(given or at, certain, "state-layout", cause, cure)
    if (engine.pp or 1) > 1:
        # A push producer may have either, if its decoder has no stages.
        certain = release.is_exact and not (
            config["kv_connector"] == _PUSH and engine.role == "prefill"
        )
        layout = engine.command.env.get("VLLM_KV_CACHE_LAYOUT")
        faults = [
            (engine.value(_DCP), (engine.size(_DCP) or 1) > 1, "context parallelism"),
            (layout, layout and layout.text in _PACKED, "a packed KV layout"),
        ]
        for place, is_used, what in faults:
            if place and is_used:
                cause = f"This vLLM refuses NIXL with {what} and pipeline stages."
                cure = f"Remove one of the two, {_UPGRADE}."
                yield finding(place, certain, "refused-with-stages", cause, cure)


def _check_weights_id(engine: Engine) -> Iterator[Finding]:
    release, shares = engine.container.release, engine.connector("Nixl")
    if not release.is_old:
        shares = shares or engine.connector("AIBrix")
    if not (shares and engine.model) or release.is_stock:
        return
    settings, place = engine.connectors[0][1], "--kv-transfer-config"
    if release.is_old:
        place = "kv_connector_extra_config"
        settings = extra if isinstance(extra := shares[1].get(place), dict) else {}
    if "://" in engine.model.text and not settings.get("weights_id"):
        cause = "The engine cannot sample weights in an object store, so it stops."
        cure = f'Add "weights_id": "NAME" to {place}.'
        certain = "stagewise" in engine.container.image.text
        yield finding(shares[0], certain, "unnamed-weights", cause, cure)


class _Fault(NamedTuple):
    code: str
    at: Word | None
    cause: str
    cure: str
    is_certain: bool = True


def check_pairs(engines: Sequence[Engine]) -> Iterator[Finding]:
    """An engine that can pair with none of the other role's nearest to it."""
    usable = [e for e in engines if e.connector("Nixl") and not e.has("--headless")]
    sides = [[e for e in usable if e.role == role] for role in ("prefill", "decode")]
    for engine in sides[0] + sides[1]:
        peers = nearest(engine, sides[engine.role == "prefill"])
        pairs = [
            (engine, p) if engine.role == "prefill" else (p, engine) for p in peers
        ]
        judged = []
        for prefill, decode in pairs:
            judged.append(([*_faults(prefill, decode)], prefill, decode))
            if not judged[-1][0]:
                break
        if not judged:
            continue
        faults, prefill, decode = min(judged, key=lambda each: len(each[0]))
        place = f"{prefill.start.node.source.name}:{prefill.start.line()}"
        runs = prefill.command.surely_runs and decode.command.surely_runs
        for code, at, cause, cure, is_certain in faults:
            cause = (
                f"This decoder cannot pair with the prefill engine at {place}: {cause}"
            )
            yield finding(at or decode.start, is_certain and runs, code, cause, cure)


def nearest(engine: Engine, others: Sequence[Engine]) -> list[Engine]:
    """Those in its own object, or else its own file, or else its namespace."""

    def namespace(each: Engine) -> str:
        return each.workload.node.get("metadata", "namespace").text

    node = engine.workload.node
    others = [each for each in others if namespace(each) == namespace(engine)]
    return (
        [each for each in others if each.workload.node is node]
        or [each for each in others if each.workload.node.source is node.source]
        or others
    )


def _is_on(connector: dict[str, Any], switch: str) -> bool:
    extra = connector.get("kv_connector_extra_config")
    return not isinstance(extra, dict) or bool(extra.get(switch, True))


def _faults(prefill: Engine, decode: Engine) -> Iterator[_Fault]:
    theirs, ours = prefill.connector("Nixl"), decode.connector("Nixl")
    assert theirs and ours
    is_enforced = _is_on(ours[1], "enforce_handshake_compat")
    versions = [each.container.release.version for each in (prefill, decode)]
    if all(versions) and versions[0] != versions[1]:
        cause = f"that runs vLLM {versions[0]}, and this {versions[1]}."
        image = Word("", decode.container.image)
        yield _Fault(
            "pair-mismatch", image, cause, "Use one image for both.", is_enforced
        )
        return
    modes = [_MODES.get(str(config["kv_connector"])) for _, config in (theirs, ours)]
    if None in modes:
        return
    if modes[0] != modes[1]:
        cause = f"that one's connector {modes[0]}, and this one's {modes[1]}."
        yield _Fault(
            "pair-mismatch", ours[0], cause, "Give both the same kv_connector."
        )
        return
    is_patched = not decode.container.release.is_stock
    needs_proof = is_patched and _is_on(ours[1], "check_input")
    if needs_proof and prefill.container.release.is_stock:
        cause = "that is stock and gives no proof, so each prompt is computed again."
        cure = "Patch the prefill engines first."
        yield _Fault("no-proof", ours[0], cause, cure, is_certain=False)
    if is_enforced:
        has_proof = _pairs_anything(prefill) and _is_on(theirs[1], "check_input")
        yield from _hash_faults(prefill, decode, needs_proof and has_proof)
    yield from _draft_faults(prefill, decode)
    yield from _layout_faults(prefill, decode, pushes=modes[0] == "pushes")


def _hash_faults(prefill: Engine, decode: Engine, is_proven: bool) -> Iterator[_Fault]:
    # 0.10.2 has no hash, so it pairs two names of one model. So does a proof.
    is_hashed = not (decode.container.release.is_old or is_proven)
    theirs, ours = prefill.model, decode.model
    if theirs and ours and theirs.known and ours.known and theirs.text != ours.text:
        cause = f"that serves {theirs.text}, and this {ours.text}."
        cure = "Give both the same name or path, letter for letter."
        if is_proven:
            cure = "Make sure that both paths hold the same files, or use one path."
        yield _Fault("pair-mismatch", ours, cause, cure, is_hashed)
    for flag, default in _HASHED.items():
        values = prefill.text(flag, default), decode.text(flag, default)
        if None not in values and values[0] != values[1]:
            cause = f"{flag} is {values[0]} there, and {values[1]} here."
            # The model's own dtype may be the one that the other side names.
            certain = flag != "--dtype" or default not in values
            cure = f"Give both the same {flag}."
            yield _Fault("pair-mismatch", decode.value(flag), cause, cure, certain)


def _draft_faults(prefill: Engine, decode: Engine) -> Iterator[_Fault]:
    at, config = decode.settings(_DRAFT)
    flags = _DRAFT, "--spec-method", "--spec-model"
    given = config.get("method"), config.get("model"), *map(decode.text, flags[1:])
    draft = str(next(filter(None, given), ""))
    # These two guess from the text, and have no layers.
    if not draft or draft.startswith(("ngram", "suffix")):
        return
    if not (prefill.has(*flags) or prefill.may_have_more_flags):
        cause = f"only this one has a draft ({draft[:80]}), whose layers need KV too."
        cure = f"Give the prefill engine the same {_DRAFT}."
        certain = decode.container.release.is_exact
        yield _Fault("pair-mismatch", at, cause, cure, certain)


def _layout_faults(prefill: Engine, decode: Engine, pushes: bool) -> Iterator[_Fault]:
    release, at = decode.container.release, decode.value("--tensor-parallel-size")
    both_can = _pairs_anything(prefill) and _pairs_anything(decode)
    if (
        prefill.tp
        and decode.tp
        and not (both_can if pushes else _pairs_anything(decode))
    ):
        sizes = f"its TP size is {prefill.tp}, and this one's {decode.tp}"
        if release.is_old and decode.tp % prefill.tp:
            cause = f"{sizes}, which must be a multiple."
            yield _Fault(
                "pair-layout", at, cause, f"Make it one, {_UPGRADE}.", release.is_exact
            )
        elif not release.is_old:
            rule = engine_function(
                default_home(), False, "layouts/layout_rules", "check_tp_sizes"
            )
            try:
                rule(decode.tp, prefill.tp)
            except ValueError:
                cause = f"{sizes}, and neither divides the other."
                cure = f"Choose sizes that do, {_UPGRADE}."
                yield _Fault("pair-layout", at, cause, cure, release.is_exact)
    theirs, ours = (each.size("--block-size", 0) for each in (prefill, decode))
    if not (theirs and ours) or theirs == ours:
        return
    cause = f"its blocks hold {theirs} tokens, and this one's {ours}."
    cure, at = "Give both the same --block-size", decode.value("--block-size")
    needs_cut = pushes or release.is_old or ours % theirs
    if not both_can:
        if needs_cut:
            cure = f"{cure}, {_UPGRADE}."
            yield _Fault("pair-layout", at, cause, cure, release.is_exact)
    elif what := _uncut(prefill) or _uncut(decode):
        # Such blocks still pair if the kernels split both into pages of one size.
        cause = f"{cause} Pages of {what} may not allow a cut."
        yield _Fault("pair-layout", at, cause, f"{cure}.", is_certain=False)


def _uncut(engine: Engine) -> str | None:
    """The setting that keeps an engine's pages from being cut at any row, if any."""
    dtype = engine.text("--kv-cache-dtype", "auto")
    if dtype and dtype not in ITEM_BYTES:
        return f"--kv-cache-dtype {dtype}"
    is_row_backend = engine_function(
        default_home(), False, "layouts/row_backends", "is_row_backend"
    )
    backend = (engine.text("--attention-backend") or "auto").upper()
    if backend != "AUTO" and not is_row_backend(backend, on_cuda=True):
        return f"--attention-backend {backend}"
    return None
