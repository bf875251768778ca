"""Compose files, and shell and Slurm scripts, as the pods that would do the same."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from stagewise.check.readers.documents import Node
from stagewise.check.readers.workloads import Platform, Setting, Shape, Workload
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
    container = {
        "command": ["bash", "-c", script],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
    }
    spec = {"containers": [container], "hostIPC": True, "hostNetwork": True}
    yield Workload(
        script,
        setting.pods(script.made(spec), nodes),
        Shape.GROUP if nodes > 1 else Shape.REPLICAS,
        Platform.SCRIPT,
        counts_gpus=bool(gpus),
    )


def read_compose(document: Node, setting: Setting) -> Iterator[Workload]:
    """Each service is a pod."""
    for name, service in document.get("services").fields.items():
        gpus = _gpus(service)
        image, mounts = service.get("image"), [{"name": "shm", "mountPath": "/dev/shm"}]
        container = {
            "image": image.made(_filled(image.text)),
            "command": _words(service.get("entrypoint")),
            "args": _words(service.get("command")),
            "env": _environment(service.get("environment")),
            "envFrom": [{}] if service.get("env_file") else [],
            "resources": {"limits": {"nvidia.com/gpu": gpus}},
            "volumeMounts": mounts if service.get("shm_size") else [],
        }
        size = service.get("shm_size")
        if match := _SIZE.fullmatch(size.text.lower()):
            size = size.made(match[1] + (f"{match[2].upper()}i" if match[2] else ""))
        mounted = (*service.get("volumes"), *service.get("tmpfs"), service.get("tmpfs"))
        spec = {
            "containers": [container],
            "volumes": [{"name": "shm", "emptyDir": {"sizeLimit": size}}],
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
