"""Runs every rule on a set of manifests."""

from collections.abc import Iterator, Sequence

from stagewise.check.findings import Finding
from stagewise.check.models.model import Model
from stagewise.check.readers import hosts, kubernetes
from stagewise.check.readers.documents import Node, read_documents
from stagewise.check.readers.engines import Engine, find_engines
from stagewise.check.readers.workloads import Setting, Workload
from stagewise.check.rules import cluster as cluster_rules
from stagewise.check.rules import commands as command_rules
from stagewise.check.rules import network as network_rules
from stagewise.check.rules import pairs as pair_rules
from stagewise.check.rules import pods as pod_rules
from stagewise.errors import StagewiseError

MAX_ENGINES = 500

_RULES = (
    command_rules.check_flags,
    command_rules.check_quoting,
    command_rules.check_image,
    command_rules.check_offloading,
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
        workloads = [*_workloads(document, Setting(release, config_maps))]
        for workload in workloads:
            engines += (found := list(find_engines(workload)))
            findings.update(pod_rules.check_unfound(workload, found))
        if not workloads:
            findings.update(pod_rules.check_unread(document))
    if len(engines) > MAX_ENGINES:
        raise StagewiseError(
            "too-large",
            f"there are more than {MAX_ENGINES} engines. Pass fewer at once.",
        )
    for engine in engines:
        findings.update(command_rules.check_partition(engine, layers))
        findings.update(pair_rules.check_connector(engine, model))
        for rule in _RULES:
            findings.update(rule(engine))
    findings.update(network_rules.check_side_channels(engines))
    findings.update(pair_rules.check_pairs(engines))
    # A store's own manifest has no engine, and has been checked.
    if not all(each.get("kind").text == "KVCache" for each in documents):
        findings.update(pod_rules.check_found(documents, engines))
    return engines, sorted(findings)


def _read(name: str) -> list[Node]:
    documents = [
        each
        for each in read_documents(name)
        if each.is_script
        or each.get("kind").text
        or each.get("services").fields
        or each.get("spec")
    ]
    if not any(
        d.is_script or d.get("kind").text or d.get("services") for d in documents
    ):
        raise StagewiseError(
            "bad-file",
            f"{name} holds no Kubernetes object, as nothing in it has a `kind`, and no "
            "Compose service. Pass what you would give to `kubectl apply` or `docker "
            "compose`, or a script that starts with #!.",
        )
    return documents


def _workloads(document: Node, setting: Setting) -> Iterator[Workload]:
    if document.is_script:
        return hosts.read_script(document, setting)
    if document.get("services") and not document.get("kind"):
        return hosts.read_compose(document, setting)
    return kubernetes.read_workloads(document, setting)
