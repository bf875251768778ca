"""Runs every rule on a set of manifests."""

from collections.abc import Sequence

from stagewise.check import cluster_rules, command_rules, network_rules, pod_rules
from stagewise.check.documents import read_documents
from stagewise.check.engines import Engine, find_engines
from stagewise.check.findings import Finding
from stagewise.check.workloads import read_workload
from stagewise.errors import StagewiseError

MAX_ENGINES = 500

_RULES = (
    command_rules.check_flags,
    command_rules.check_quoting,
    command_rules.check_image,
    pod_rules.check_shared_memory,
    pod_rules.check_start_time,
    pod_rules.check_model_volume,
    cluster_rules.check_gpus,
    cluster_rules.check_nodes,
)


def check_manifests(
    files: Sequence[str], release: str | None, layers: int | None
) -> tuple[list[Engine], list[Finding]]:
    """The engines in these files, and what is wrong.

    Args:
        files: Paths, or `-` for standard input.
        release: The vLLM release, in place of what the images' tags say.
        layers: How many layers the model has, if known.
    """
    engines: list[Engine] = []
    findings: set[Finding] = set()
    for name in dict.fromkeys(files):
        documents = read_documents(name)
        if not any(document.get("kind").text for document in documents):
            raise StagewiseError(
                "bad-file",
                f"{name} holds no Kubernetes object, as nothing in it has a `kind`. "
                "Pass what you would give to `kubectl apply`.",
            )
        for document in documents:
            if document.get("kind").text == "KVCache":
                findings.update(cluster_rules.check_kv_cache(document))
            elif workload := read_workload(document, release):
                engines += (found := list(find_engines(workload)))
                findings.update(pod_rules.check_unfound(workload, found))
            else:
                findings.update(pod_rules.check_unread(document))
    if len(engines) > MAX_ENGINES:
        raise StagewiseError(
            "too-large",
            f"there are more than {MAX_ENGINES} engines. Pass fewer at once.",
        )
    for engine in engines:
        findings.update(command_rules.check_partition(engine, layers))
        for rule in _RULES:
            findings.update(rule(engine))
    findings.update(network_rules.check_side_channels(engines))
    return engines, sorted(findings)
