"""Faults in the pod around one engine: memory, probes and volumes."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from stagewise.check.findings import Finding, finding
from stagewise.check.readers.documents import Node
from stagewise.check.readers.engines import Engine
from stagewise.check.readers.kubernetes import KINDS
from stagewise.check.readers.workloads import Platform

# What the multiprocessing executor asks of /dev/shm at once, from vLLM 0.35.0 on.
SHM_MIB = 160
# A guess at start-up: a fixed part, and reading bfloat16 weights at 400 MB/s.
START_SECONDS, SECONDS_PER_BILLION = 60, 5
_MORE_SHM = {
    Platform.COMPOSE: "Set shm_size to a few GiB.",
    Platform.DOCKER: "Pass --ipc=host, or a --shm-size of a few GiB.",
}
_UNITS = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def _mounts(container: Node) -> dict[str, Node]:
    return {
        m.get("name").text: m.get("mountPath") for m in container.get("volumeMounts")
    }


def check_shared_memory(engine: Engine) -> Iterator[Finding]:
    """Workers talk through /dev/shm, of which a container gets 64 MiB."""
    spec, release = engine.pod.spec, engine.container.release
    platform = engine.workload.platform
    is_given = engine.workload.is_kuberay or platform is Platform.OPERATOR
    if engine.workers == 1 or is_given or spec.get("hostIPC").is_true:
        return
    mounts = _mounts(engine.container.node)
    at, size = engine.container.node, "64 MiB"
    for volume in spec.get("volumes"):
        path = mounts.get(volume.get("name").text)
        if path and path.text.rstrip("/") in ("/dev/shm", "/dev"):
            at = volume.get("emptyDir", "sizeLimit")
            match = re.fullmatch(r"(\d+\.?\d*)(k|[KMG]i?|)", size := at.text)
            if not match or float(match[1]) * _UNITS.get(match[2], 1) >= SHM_MIB << 20:
                return
    yield finding(
        at,
        release.is_exact and not release.is_old and not engine.uses_ray,
        "shared-memory",
        f"/dev/shm has {size}, too little for {engine.workers} workers: vLLM "
        f"wants {SHM_MIB} MiB, and NCCL more.",
        _MORE_SHM.get(
            platform, "Mount an emptyDir with medium: Memory and a few GiB at /dev/shm."
        ),
    )


def check_start_time(engine: Engine) -> Iterator[Finding]:
    """A probe that restarts the container before the model has loaded."""
    node = engine.container.node
    name = "startupProbe" if node.get("startupProbe") else "livenessProbe"
    probe = node.get(name)
    # KubeRay's pods are usually probed for Ray, which is up long before vLLM.
    port = probe.get("httpGet", "port").text or probe.get("tcpSocket", "port").text
    if not probe or (
        engine.workload.is_kuberay and port != str(engine.size("--port", 8000))
    ):
        return
    allowed = probe.get("failureThreshold").number(3) * probe.get(
        "periodSeconds"
    ).number(10)
    allowed += probe.get("initialDelaySeconds").number()
    model = engine.model.text if engine.model else ""
    if match := re.search(
        r"(?i)(?<![\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d+)?)b(?![a-z\d])", model
    ):
        billions, what = int(match[1] or 1) * float(match[2]), f"a {match[0]} model"
    else:
        billions, what = (
            min(engine.workers, 16) * 10,
            f"a model on {engine.workers} GPU(s)",
        )
    needed = round(START_SECONDS + SECONDS_PER_BILLION * billions)
    if allowed < needed:
        yield finding(
            probe,
            False,
            "start-time",
            f"The {name} restarts the container after {allowed} s, and {what} may "
            f"need {needed} s or more to start.",
            f"Let a startupProbe's failureThreshold x periodSeconds be {2 * needed}.",
        )


def check_model_volume(engine: Engine) -> Iterator[Finding]:
    """A volume for the model that the engine does not read from."""
    model, env = engine.model, engine.command.env
    if not (model and model.known) or engine.may_have_more_flags:
        return
    used = [word.text.rpartition("=")[2] for word in (*engine.args, *env.values())]
    used.append(engine.container.node.get("workingDir").text)
    if not model.text.startswith("/") and "HF_HOME" not in env:
        used.append("/root/.cache/huggingface/hub")
    mounts = _mounts(engine.container.node)
    for volume in engine.pod.spec.get("volumes"):
        name = volume.get("name").text
        path = mounts.get(name)
        sources = [
            field.text
            for kind in volume.fields.values()
            for field in kind.fields.values()
        ]
        if not re.search(
            "(?i)model|weights", " ".join([name, *sources, path.text if path else ""])
        ):
            continue
        if path and any(PurePosixPath(each).is_relative_to(path.text) for each in used):
            continue
        how = f"nothing points to {path.text}" if path else "it is not mounted"
        yield finding(
            path or volume,
            False,
            "unused-volume",
            f"The volume {name} is never used: {how}, so {model.text} is fetched or "
            "read from elsewhere on each start.",
            "Mount it, and serve the model from it or point HF_HOME at it.",
        )


def check_kind(document: Node) -> Iterator[Finding]:
    """A kind in the wrong case."""
    kind = document.get("kind")
    for known in KINDS - {kind.text}:
        if known.lower() == kind.text.lower():
            cause = f"Kubernetes has no kind {kind.text}."
            yield finding(kind, True, "wrong-kind", cause, f"Write {known}.")
