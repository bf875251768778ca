"""Faults of an engine that spans pods, and of the store's own pods."""

import math
import re
from collections.abc import Iterator

from stagewise.check.findings import Finding, finding
from stagewise.check.readers.documents import Node
from stagewise.check.readers.engines import Engine
from stagewise.check.readers.workloads import Container
from stagewise.check.release import split_image
from stagewise.series import release_numbers

# Head and workers cannot differ in these.
_SHARED_PACKAGES = {"ray", "vllm", "nixl", "torch", "aibrix-kvcache", "infinistore"}
_SAME_IMAGE = "Build one image with everything, and use it on head and workers."
_ANNOTATIONS = "infinistore.kvcache.orchestration.aibrix.ai/"


def check_gpus(engine: Engine) -> Iterator[Finding]:
    """Fewer GPUs than workers."""
    container, workload = engine.container, engine.workload
    has_others = any(c.has_other_chips for p in workload.pods for c in p.containers)
    if engine.pod.spec.get("resourceClaims") or has_others or not workload.counts_gpus:
        return
    nodes, needed = (
        engine.size("--nnodes") if engine.has("--nnodes") else 1,
        engine.workers,
    )
    have, where = container.gpus, "the container has"
    in_all = sum(pod.main.gpus * pod.count for pod in workload.pods)
    certain = bool(in_all) and engine.command.surely_runs
    cure = "Ask for more GPUs, or lower the parallel sizes."
    if nodes is None:
        return
    if nodes > 1:
        needed = math.ceil(needed / nodes)
        pods = sum(pod.count for pod in workload.pods)
        if workload.is_cluster and pods < nodes:
            cause = f"--nnodes is {nodes}, but the group has {pods} pods."
            at = engine.value("--nnodes") or engine.start
            yield finding(at, True, "too-few-gpus", cause, "Make them equal.")
    elif engine.uses_ray and workload.is_cluster:
        have, where = in_all, "the cluster has"
    else:
        needed *= engine.local_dp
        if workload.is_cluster and in_all >= needed:
            cure = "Span the pods with --distributed-executor-backend ray or --nnodes."
        joins = any(
            {"ray", "multi-node-serving.sh"} & {*c.names} for c in container.commands
        )
        if not workload.is_cluster and (joins or "RAY_ADDRESS" in engine.command.env):
            if in_all >= needed:
                return
            certain = False  # Pods of other workloads may join.
    if have < needed and (in_all or needed > 1):
        sizes = f"TP {engine.tp or '?'} x PP {engine.pp or '?'}"
        cause = f"{sizes} needs {needed} GPUs here, but {where} {have}."
        place = container.gpu_field or engine.start
        certain = certain and not (engine.may_have_more_flags and workload.is_cluster)
        yield finding(place, certain, "too-few-gpus", cause, cure)


def check_nodes(engine: Engine) -> Iterator[Finding]:
    """What the head has and its workers lack."""
    workload, head = engine.workload, engine.container
    others = [p.main for p in workload.pods if p is not engine.pod and p.count]
    if engine.pod is not workload.pods[0] or not workload.is_cluster:
        others = []
    if engine.uses_ray or workload.is_kuberay:
        for container in (head, *others):
            yield from _check_ray(container)
    for worker in others:
        yield from _compare_images(head, worker)
        yield from _compare_packages(head, worker)
        if engine.uses_ray:
            yield from _check_store_variables(engine, worker)
    if others and engine.uses_ray:
        yield from _check_p2p_probe(engine)


def _check_ray(container: Container) -> Iterator[Finding]:
    release = container.release
    if release.is_stock and not release.is_old and "ray" not in container.packages:
        cause = f"The official image of vLLM {release.like} has no Ray."
        cure = "Use the stagewise image, which has ray[default]."
        yield finding(container.image, release.is_exact, "no-ray", cause, cure)


def _compare_images(head: Container, worker: Container) -> Iterator[Finding]:
    if split_image(head.image.text) != split_image(worker.image.text):
        ours, theirs = head.release, worker.release
        differ = bool(
            ours.version and theirs.version and ours.version != theirs.version
        )
        ours_on_one = head.is_ours != worker.is_ours
        certain = differ or (ours_on_one and (ours.is_stock or theirs.is_stock))
        cause = f"The head runs {head.image.text}, and this worker {worker.image.text}."
        yield finding(worker.image, certain, "different-images", cause, _SAME_IMAGE)


def _compare_packages(head: Container, worker: Container) -> Iterator[Finding]:
    same_image = split_image(head.image.text) == split_image(worker.image.text)
    for name in {*head.packages, *worker.packages}:
        ours, theirs = head.packages.get(name), worker.packages.get(name)
        if ours and theirs and ours.text == theirs.text:
            continue
        on_head, on_worker = (
            word.text if word else f"no {name}" for word in (ours, theirs)
        )
        cause = f"The head's script installs {on_head}, and a worker's {on_worker}."
        if name == "ray" and not theirs:
            cause += " KubeRay's probes stop a worker that lacks ray[default]."
        at = ours or theirs or worker.node
        # Extras of vLLM, such as audio, serve the API server alone.
        is_extra = not theirs and re.fullmatch(r"vllm\[.*\]", on_head)
        certain = same_image and name in _SHARED_PACKAGES and not is_extra
        yield finding(at, certain, "different-packages", cause, _SAME_IMAGE)


def _check_store_variables(engine: Engine, worker: Container) -> Iterator[Finding]:
    release = engine.container.release
    if not release.is_old or engine.container.is_ours:
        return
    theirs = {*worker.env, *(name for c in worker.commands for name in c.env)}
    env = engine.command.env
    if missing := sorted(n for n in env if n.startswith("AIBRIX_") and n not in theirs):
        yield finding(
            min((env[name] for name in missing), key=lambda word: word.line()),
            release.is_stock and not worker.may_have_more_env,
            "head-only-variables",
            f"{len(missing)} AIBRIX_* variable(s) are set on the head only, and stock "
            f"vLLM {release.version} does not pass them to workers.",
            "Set them on the workers too, or use the stagewise image.",
        )


def _check_p2p_probe(engine: Engine) -> Iterator[Finding]:
    release, skip = (
        engine.container.release,
        engine.command.env.get("VLLM_SKIP_P2P_CHECK"),
    )
    by_default = release.is_old and release_numbers(release.version or "") < [0, 10, 1]
    probes = skip.known and skip.text != "1" if skip else by_default
    is_used = (engine.tp or 1) > 1 and not engine.has("--disable-custom-all-reduce")
    if probes and is_used and not engine.container.is_ours:
        yield finding(
            skip or engine.container.image,
            False,
            "p2p-probe",
            "All ranks wait at one barrier while each node probes every pair of its "
            "GPUs; a node that is stopped meanwhile takes the others down.",
            "Set VLLM_SKIP_P2P_CHECK=1, or use the stagewise image.",
        )


def check_kv_cache(document: Node) -> Iterator[Finding]:
    """AIBrix's controller takes a `KVCache`'s pod template as it is."""
    containers = [*document.get("spec", "cache", "template", "spec", "containers")]
    annotations = document.get("metadata", "annotations").fields
    words = " ".join(
        word.text
        for c in containers
        for key in ("command", "args")
        for word in c.get(key)
    )
    lost = [
        f"--{name.removeprefix(_ANNOTATIONS)}={annotations[name].text}"
        for name in annotations
        if name.startswith(_ANNOTATIONS)
        and f"--{name.removeprefix(_ANNOTATIONS)}" not in words
    ]
    if containers and (lost or not words):
        cause = "The controller uses a pod template as it is, and this one has "
        cause += "a command that ignores the annotations" if words else "no command"
        cause += f", so the server never gets {' or '.join(lost)}." if lost else "."
        cure = "Remove spec.cache.template, or give it the whole `infinistore` command."
        yield finding(containers[0], bool(lost), "store-template", cause, cure)
