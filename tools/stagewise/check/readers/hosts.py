"""Compose files, scripts and SkyPilot's tasks, as the pods that would do the same."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from stagewise.check.readers.documents import Node, whole_number
from stagewise.check.readers.workloads import SET_UP, Platform, Setting, Shape, Workload
from stagewise.errors import StagewiseError

_VARIABLE = re.compile(r"\$\$|\$\{(\w+):?-([^}]*)\}|\$\{(\w+)[^}]*\}|\$(\w+)")
_SIZE = re.compile(r"(\d+\.?\d*) *([kmg]?)b?")


def read_script(script: Node, setting: Setting) -> Iterator[Workload]:
    """It has the host's network and memory, and the GPUs that `#SBATCH` asks for."""

    def asked(pattern: str) -> int:
        found = re.findall(
            rf"(?m)^#SBATCH[ \t][^#\n]*?{pattern}(\d{{1,6}})\b", script.text
        )
        return int(found[-1]) if found else 0

    nodes = asked(r"(?:--nodes[= ]|-N ?)") or 1
    gpus = asked(r"(?:--gres[= ]gpu:|--gpus-per-node[= ])(?:[\w.-]+:)?")
    yield _on_hosts(script, setting, {"command": ["bash", "-c", script]}, nodes, gpus)


def read_sky_task(task: Node, setting: Setting) -> Iterator[Workload]:
    """SkyPilot runs the script on every node, and tells it how many there are."""
    asked, nodes = (
        task.get("resources", "accelerators"),
        task.get("num_nodes").number(1),
    )
    # It is `H100:4` or `{H100: 4}`, or a choice among several.
    choices = [
        f"{k}:{v.text or 1}" if ":" not in k else k for k, v in asked.fields.items()
    ]
    choices += (each.text for each in (asked, *asked) if each.text)
    counts = {whole_number(each.partition(":")[2] or "1") for each in choices}
    gpus = (counts.pop() or 0) if len(counts) == 1 and "tpu-" not in str(choices) else 0
    given = task.get("envs").fields | {"SKYPILOT_NUM_NODES": task.made(nodes)}
    if gpus:
        given["SKYPILOT_NUM_GPUS_PER_NODE"] = asked.made(gpus)
    image = task.get("resources", "image_id")
    container = {
        "image": image.made(image.text.partition("docker:")[2]),
        "command": ["bash", "-c", task.get("run")],
        SET_UP: task.get("setup"),
        "env": [{"name": k, "value": v or v.made(f"$({k})")} for k, v in given.items()],
    }
    yield _on_hosts(task, setting, container, nodes, gpus)


def _on_hosts(
    document: Node, setting: Setting, container: dict[str, Any], nodes: int, gpus: int
) -> Workload:
    container = container | {"resources": {"limits": {"nvidia.com/gpu": gpus}}}
    spec = {"containers": [container], "hostIPC": True, "hostNetwork": True}
    return Workload(
        document,
        setting.pods(document.made(spec), nodes),
        Shape.GROUP if nodes > 1 else Shape.REPLICAS,
        Platform.SCRIPT,
        counts_gpus=bool(gpus),
    )


def read_compose(document: Node, setting: Setting) -> Iterator[Workload]:
    """Each service is a pod."""
    for name, service in document.get("services").fields.items():
        gpus = _gpus(service)
        image = service.get("image")
        mounts, volumes = shared_memory(service.get("shm_size"))
        container = {
            "image": image.made(_filled(image.text)),
            "command": _words(service.get("entrypoint")),
            "args": _words(service.get("command")),
            "env": _environment(service.get("environment")),
            "envFrom": [{}] if service.get("env_file") else [],
            "resources": {"limits": {"nvidia.com/gpu": gpus}},
            "volumeMounts": mounts,
        }
        mounted = (*service.get("volumes"), *service.get("tmpfs"), service.get("tmpfs"))
        spec = {
            "containers": [container],
            "volumes": volumes,
            "hostIPC": service.get("ipc").text == "host"
            or any("/dev/shm" in str(each.plain) for each in mounted),
            "hostNetwork": service.get("network_mode").text == "host",
        }
        yield Workload(
            document,
            setting.pods(service.made(spec)),
            platform=Platform.COMPOSE,
            names=(name,),
            replicas=service.get("deploy", "replicas").number(1),
            counts_gpus=gpus is not None,
        )


def shared_memory(size: Node) -> tuple[list[Any], list[Any]]:
    """The mounts and the volumes that stand for Docker's size of /dev/shm."""
    if match := _SIZE.fullmatch(size.text.lower()):
        size = size.made(match[1] + (f"{match[2].upper()}i" if match[2] else ""))
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}] if size else []
    return mounts, [{"name": "shm", "emptyDir": {"sizeLimit": size}}]


def _filled(text: str) -> str:
    """With Compose's defaults. A variable that has none becomes `$(NAME)`."""

    def value(match: re.Match[str]) -> str:
        if name := match[3] or match[4]:
            return f"$({name})"
        return match[2] if match[1] else "$"

    return _VARIABLE.sub(value, text)


def _words(command: Node) -> list[Node]:
    if not command.text:
        return [item.made(_filled(item.text)) for item in command]
    try:
        return [command.made(word) for word in shlex.split(_filled(command.text))]
    except ValueError:
        raise StagewiseError(
            "bad-file",
            f"{command.source.name}:{command.line()}: a quote in this command is never "
            "closed. Close it.",
        ) from None


def _environment(variables: Node) -> list[Any]:
    pairs = [
        (name, value, bool(value), value.text)
        for name, value in variables.fields.items()
    ]
    for item in variables:
        name, equals, text = item.text.partition("=")
        pairs.append((name, item, bool(equals), text))
    # One without a value comes from the host.
    return [
        {"name": name, "value": at.made(_filled(text) if has_value else f"$({name})")}
        for name, at, has_value, text in pairs
    ]


def _gpus(service: Node) -> Node | None:
    """How many it gets, unless that depends on the host."""
    reserved = service.get("deploy", "resources", "reservations", "devices")
    devices: list[Node] = [*reserved, *service.get("gpus")]
    for device in devices:
        if ids := [*device.get("device_ids")]:
            return device.made(len(ids))
        if device.get("count").number():
            return device.get("count")
    return None
