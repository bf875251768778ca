"""Finds the pod templates in a Kubernetes object of any kind."""

from collections.abc import Iterator

from stagewise.check.readers import operators
from stagewise.check.readers.documents import Node
from stagewise.check.readers.workloads import Pod, Setting, Shape, Workload

# Kubernetes takes no other spelling of these.
KINDS = {
    *("Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"),
    *("ConfigMap", "Service", "KVCache", "LeaderWorkerSet", "StormService"),
    *("RayCluster", "RayClusterFleet", "RayJob", "RayService"),
    *("ModelServing", "RoleBasedGroup", *operators.READERS),
}


def read_workloads(document: Node, setting: Setting) -> Iterator[Workload]:
    """The workloads that an object describes."""
    names: tuple[str, ...] = (document.get("metadata", "name").text,)
    reader = operators.READERS.get(document.get("kind").text)
    if reader and (found := [*reader(document, setting)]):
        yield from found
        return
    pending = [(document.get("spec"), names, 1)]
    while pending:
        node, names, replicas = pending.pop()
        labels = node.get("metadata", "labels").fields.values()
        names += (node.get("name").text, *(label.text for label in labels))
        replicas *= node.get("replicas").number(1)
        if group := _group(document, node, setting):
            if group[0]:
                yield Workload(document, *group, names=names, replicas=replicas)
        elif pods := setting.pods(node, replicas):
            yield Workload(document, pods, names=names, replicas=replicas)
        else:
            children = [*node.fields.items(), *(("", item) for item in node)]
            pending += ((c, (*names, key), replicas) for key, c in reversed(children))


def _group(
    document: Node, node: Node, setting: Setting
) -> tuple[list[Pod], Shape] | None:
    """The pods below a node, if together they make one engine."""
    if node.get("headGroupSpec"):
        return _ray_cluster(document.get("spec"), node, setting), Shape.KUBERAY
    if group := node.get("leaderWorkerTemplate"):
        size, leader = group.get("size").number(1), group.get("leaderTemplate", "spec")
        worker, count = group.get("workerTemplate", "spec"), size - bool(leader)
        pods = setting.pods(leader, LWS_GROUP_SIZE=str(size))
        return pods + setting.pods(worker, count, LWS_GROUP_SIZE=str(size)), Shape.GROUP
    # A role of Kthena's ModelServing.
    if entry := node.get("entryTemplate", "spec"):
        worker, asked = node.get("workerTemplate", "spec"), node.get("workerReplicas")
        return setting.pods(entry) + setting.pods(worker, asked.number()), Shape.GROUP
    # A role of a RoleBasedGroup, in its two versions.
    if group := node.get("leaderWorkerPattern") or node.get("leaderWorkerSet"):
        spec = group.get("template", "spec") or node.get("template", "spec")
        return setting.pods(spec, group.get("size").number(1)), Shape.GROUP
    return None


def _ray_cluster(spec: Node, cluster: Node, setting: Setting) -> list[Pod]:
    head = cluster.get("headGroupSpec", "template", "spec")
    submitted = [*operators.ray_serve_containers(spec.get("serveConfigV2").parsed())]
    if entry := spec.get("entrypoint"):
        submitted.append({"command": entry.made(["sh", "-c", entry])})
    if containers := [*head.get("containers")]:
        # What a RayJob or a RayService submits runs beside the head's own command.
        beside = containers[0].fields | {"args": None}
        more = [beside | each for each in submitted]
        head = head.made(head.fields | {"containers": [*containers, *more]})
    pods = setting.pods(head)
    for group in cluster.get("workerGroupSpecs"):
        count = max(group.get(key).number() for key in ("replicas", "minReplicas"))
        if cluster.get("enableInTreeAutoscaling").is_true:
            count = group.get("maxReplicas").number(1 << 20)
        count *= group.get("numOfHosts").number(1)
        pods += setting.pods(group.get("template", "spec"), count)
    return pods
