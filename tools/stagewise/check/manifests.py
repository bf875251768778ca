"""Runs every rule on a set of manifests."""

import itertools
from collections.abc import Sequence

from stagewise.check.findings import Finding
from stagewise.check.models.model import Model
from stagewise.check.readers import docker, hosts, kubernetes, operators
from stagewise.check.readers.documents import Node, read_documents
from stagewise.check.readers.engines import Engine, find_engines
from stagewise.check.readers.workloads import Setting
from stagewise.check.rules import cluster as cluster_rules
from stagewise.check.rules import commands as command_rules
from stagewise.check.rules import network as network_rules
from stagewise.check.rules import pairs as pair_rules
from stagewise.check.rules import pods as pod_rules
from stagewise.check.rules import roles as role_rules
from stagewise.check.rules import unread as unread_rules
from stagewise.errors import StagewiseError

MAX_ENGINES = 500

_RULES = (
    command_rules.check_flags,
    command_rules.check_quoting,
    command_rules.check_image,
    command_rules.check_offloading,
    command_rules.check_dynamo,
    unread_rules.check_sizes,
    network_rules.check_transport,
    pod_rules.check_shared_memory,
    pod_rules.check_start_time,
    pod_rules.check_model_volume,
    cluster_rules.check_gpus,
    cluster_rules.check_nodes,
)


def check_manifests(
    files: Sequence[str],
    release: str | None,
    layers: int | None,
    model: Model | None = None,
) -> tuple[list[Engine], list[Finding]]:
    """The engines in these files, and what is wrong.

    Args:
        files: Paths, or `-` for standard input.
        release: The vLLM release, in place of what the images' tags say.
        layers: How many layers the model has, if known.
        model: Its shape, if known.
    """
    documents = [each for name in dict.fromkeys(files) for each in _read(name)]
    config_maps = {
        each.get("metadata", "name").text: each.get("data")
        for each in documents
        if each.get("kind").text == "ConfigMap"
    }
    engines: list[Engine] = []
    findings: set[Finding] = set()
    for document in documents:
        findings.update(pod_rules.check_kind(document))
        if document.get("kind").text == "KVCache":
            findings.update(cluster_rules.check_kv_cache(document))
            continue
        setting = Setting(release, config_maps)
        workloads = [*_reader(document)(document, setting)]
        started = (run for each in workloads for run in docker.read_runs(each, setting))
        for workload in itertools.chain(workloads, started):
            engines += (found := list(find_engines(workload)))
            findings.update(unread_rules.check_unfound(workload, found))
            if len(engines) > MAX_ENGINES:
                raise StagewiseError(
                    "too-large",
                    f"there are more than {MAX_ENGINES} engines. Pass fewer at once.",
                )
        findings.update(unread_rules.check_annotations(document))
        if not workloads:
            findings.update(unread_rules.check_unread(document))
    role_rules.give_roles(engines)
    for engine in engines:
        findings.update(command_rules.check_partition(engine, layers))
        findings.update(pair_rules.check_connector(engine, model))
        for rule in _RULES:
            findings.update(rule(engine))
    findings.update(network_rules.check_side_channels(engines))
    findings.update(pair_rules.check_pairs(engines))
    findings.update(role_rules.check_connectors(engines))
    # A store's own manifest has no engine, and has been checked.
    if not all(each.get("kind").text == "KVCache" for each in documents):
        findings.update(unread_rules.check_found(documents, engines))
    return engines, sorted(findings)


def _read(name: str) -> list[Node]:
    def is_known(document: Node) -> bool:
        is_object = bool(document.get("kind").text)
        return is_object or _reader(document) is not kubernetes.read_workloads

    documents = [d for d in read_documents(name) if is_known(d) or d.get("spec")]
    if not any(map(is_known, documents)):
        raise StagewiseError(
            "bad-file",
            f"{name} holds no Kubernetes object, as nothing in it has a `kind`, and no "
            "Compose service. Pass what you would give to `kubectl apply`, `docker "
            "compose`, `sky launch` or `serve run`, or a script that starts with #!.",
        )
    return documents


def _reader(document: Node) -> operators.Reader:
    if document.is_script:
        return hosts.read_script
    if not document.get("kind"):
        if document.get("services").fields:
            return hosts.read_compose
        if document.get("run").text:
            return hosts.read_sky_task
        if document.get("applications"):
            return operators.read_ray_serve
    return kubernetes.read_workloads
