"""Engines that are half of a pair by their names, whatever their connectors."""

from collections.abc import Iterator, Sequence

from stagewise.check.findings import Finding, finding
from stagewise.check.readers.engines import Engine
from stagewise.check.readers.workloads import Platform
from stagewise.check.rules.pairs import nearest

_OTHER = {"prefill": "decode", "decode": "prefill"}


def give_roles(engines: Sequence[Engine]) -> None:
    """A lone engine may be called a decoder, so a name counts only beside a peer."""
    sides = {
        role: [
            e for e in engines if role in (e.role, e.role == "single" and e.named_role)
        ]
        for role in _OTHER
    }
    for role, side in sides.items():
        for engine in side:
            peers = nearest(engine, _of_its_model(engine, sides[_OTHER[role]]))
            if peers and any(each.connectors for each in (engine, *peers)):
                engine.role = role


def _of_its_model(engine: Engine, others: Sequence[Engine]) -> list[Engine]:
    def names(each: Engine) -> set[str]:
        words = each.model, each.value("--served-model-name")
        return {word.text for word in words if word}

    return [other for other in others if names(other) & names(engine)]


def check_connectors(engines: Sequence[Engine]) -> Iterator[Finding]:
    """An engine without NIXL, all of whose peers have it."""
    for engine in engines:
        if engine.role not in _OTHER or engine.connector("Nixl"):
            continue
        is_unread = engine.has("--kv-transfer-config") and not engine.connectors
        # With this flag, Dynamo's older releases write the connector themselves.
        is_chosen = any(flag.typed == "--connector" for flag in engine.flags)
        if is_unread or is_chosen or engine.may_have_more_flags:
            continue
        peers = nearest(engine, [e for e in engines if e.role == _OTHER[engine.role]])
        if engine.has("--headless") or not (
            peers and all(peer.connector("Nixl") for peer in peers)
        ):
            continue
        place = f"{peers[0].start.node.source.name}:{peers[0].start.line()}"
        yield finding(
            engine.start,
            engine.workload.platform is not Platform.OPERATOR
            and not engine.is_dynamo
            and engine.command.surely_runs
            and peers[0].workload.node.source is engine.workload.node.source
            and not any("kv_connector_module_path" in c for _, c in engine.connectors),
            "pair-mismatch",
            f"This {engine.role} engine has no NIXL connector, though its peer at "
            f"{place} has one. So the decoder computes every prompt again.",
            "Give both the same kv_connector in --kv-transfer-config.",
        )
