"""Faults of NIXL's side channel, and of its transport."""

import re
from collections.abc import Iterator, Sequence

from stagewise.check.findings import Finding, finding
from stagewise.check.readers.documents import whole_number
from stagewise.check.readers.engines import Engine
from stagewise.check.readers.workloads import Platform

_HOST, _PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"
_OWN_ADDRESSES = ("localhost", "127.", "::1", "0.0.0.0")
_RDMA = {"all", "ib", "rc", "dc", "ud", "srd"}
_POD_IP = "from the fieldRef status.podIP"
_ADDRESSES = {
    Platform.COMPOSE: "to the service's name",
    Platform.DOCKER: "to an address at which the other engines reach this container",
    Platform.SCRIPT: "to this host's address, unless all engines run on it",
}


def check_side_channels(engines: Sequence[Engine]) -> Iterator[Finding]:
    """Addresses that a peer cannot reach, and ports that two listeners want."""
    # Only an engine's first node listens.
    engines = [e for e in engines if e.connector("Nixl") and not e.has("--headless")]
    listeners = [(engine, _ports(engine)) for engine in engines]
    for engine, ports in listeners:
        if not any(
            other is not engine and other.pod is engine.pod for other in engines
        ):
            yield from _check_host(engine)
        http = engine.size("--port", 8000)
        if http in ports:
            yield _clash(engine, True, f"its own HTTP port, {http}", ports)
    for index, (second, ours) in enumerate(listeners):
        overlapping = [
            (first, theirs)
            for first, theirs in listeners[:index]
            if max(ours.start, theirs.start) < min(ours.stop, theirs.stop)
            and (
                first.pod is second.pod or _on_the_host(first) and _on_the_host(second)
            )
        ]
        if not overlapping:
            continue
        # One finding for each engine, and a certain one if there is one.
        first, theirs = max(
            overlapping, key=lambda each: _are_together(each[0], second)
        )
        place = f"the engine at {first.start.node.source.name}:{first.start.line()}"
        if _are_together(first, second):
            certain = first.command.surely_runs and second.command.surely_runs
            yield _clash(second, certain, f"{place}, which runs beside it", theirs)
        else:
            yield _clash(second, False, f"{place}, if they share a node", theirs)


def check_transport(engine: Engine) -> Iterator[Finding]:
    """A pull that `UCX_TLS` confines to TCP between hosts."""
    nixl, word = engine.connector("Nixl"), engine.command.env.get("UCX_TLS")
    if not (nixl and word and word.known) or "Push" in nixl[1]["kv_connector"]:
        return
    names = re.findall("[a-z]+", word.text.lower())
    if word.text.strip().startswith("^"):
        is_tcp = "ib" in names and "tcp" not in names
    else:
        is_tcp = "tcp" in names and _RDMA.isdisjoint(names)
    if is_tcp:
        cure = "Use RDMA, or NixlPushConnector on both sides."
        if engine.container.release.is_old:
            cure = "Use RDMA."
        yield finding(
            word,
            False,
            "pull-over-tcp",
            "Over TCP, a decoder that dies during a read can end its prefill engine, "
            "through a fault in UCX.",
            cure,
        )


def _on_the_host(engine: Engine) -> bool:
    return engine.pod.spec.get("hostNetwork").is_true


def _are_together(first: Engine, second: Engine) -> bool:
    """Of two engines whose ports may clash, whether they surely share a network."""
    workload = first.workload
    if workload.platform is Platform.COMPOSE:
        return workload.node is second.workload.node
    is_sent_away = workload.platform is Platform.SCRIPT and (
        workload.is_cluster or {"ssh", "docker"} & {*first.command.names}
    )
    return first.pod is second.pod and not is_sent_away


def _ports(engine: Engine) -> range:
    is_old, word = engine.container.release.is_old, engine.command.env.get(_PORT)
    if word:
        first = whole_number(word.text) if word.known else None
    else:
        first = None if engine.container.may_have_more_env else 5557 if is_old else 5600
    count = max(engine.local_dp, 1) * ((engine.tp or 1) if is_old else 1)
    return range(first, first + count) if first else range(0)


def _clash(engine: Engine, certain: bool, other: str, taken: range) -> Finding:
    ports = _ports(engine)
    span = f"ports {ports[0]} to {ports[-1]}" if ports[1:] else f"port {ports[0]}"
    return finding(
        engine.command.env.get(_PORT) or engine.start,
        certain,
        "port-clash",
        f"This engine's side channel takes {span}, and clashes with {other}.",
        f"Set {_PORT} to {max(taken.stop, ports.stop) + 100}, say.",
    )


def _is_behind_aibrix(engine: Engine) -> bool:
    """Its gateway gives the decoder the prefill pod's own address."""
    document = engine.workload.node
    marks = [document.get("apiVersion").text]
    for owner in document, document.get("spec", "template"):
        marks += owner.get("metadata", "labels").fields
    return any("aibrix.ai/" in mark for mark in marks)


def _check_host(engine: Engine) -> Iterator[Finding]:
    found, word = engine.connector("Nixl"), engine.command.env.get(_HOST)
    assert found
    at, config = found
    role, pushes = config.get("kv_role"), "Push" in config["kv_connector"]
    # Dynamo finds the address by itself.
    if (role == "kv_consumer" and not pushes) or (engine.is_dynamo and not word):
        return
    if word and not (word.known and word.text.startswith(_OWN_ADDRESSES)):
        return
    if word and word.text == "0.0.0.0" and not pushes and _is_behind_aibrix(engine):
        return
    may_be_right = engine.pod.spec.get("hostNetwork").is_true or (
        engine.container.may_have_more_env if word is None else word.text == "0.0.0.0"
    )
    is_dialled = role == "kv_producer" or pushes
    yield finding(
        word or at,
        is_dialled and not may_be_right,
        "localhost-side-channel",
        f"Peers{'' if is_dialled else ' that it prefills for'} are told to reach this "
        f"engine at {word.text if word else 'localhost'}, which is their own pod.",
        f"Set {_HOST} {_ADDRESSES.get(engine.workload.platform, _POD_IP)}.",
    )
