"""The containers that a script starts with `docker run`."""

import re
from collections.abc import Iterator
from typing import Any

from stagewise.check.findings import Word
from stagewise.check.readers.documents import Node, whole_number
from stagewise.check.readers.hosts import shared_memory
from stagewise.check.readers.shell import Command
from stagewise.check.readers.variables import REFERENCE
from stagewise.check.readers.workloads import IN_A_BRANCH, Platform, Setting, Workload

# The long options that take no value. Every other one does.
_SWITCHES = {
    *("detach", "disable-content-trust", "init", "interactive", "no-healthcheck"),
    *("oom-kill-disable", "privileged", "publish-all", "quiet", "read-only", "replace"),
    *("rm", "rmi", "sig-proxy", "tty", "use-api-socket", "env-host", "no-hosts"),
    *("http-proxy", "no-hostname", "passwd", "read-only-tmpfs", "tls-verify"),
}
_SHORT = re.compile(r"-[dtiPq]*(?:([^-])=?(.*))?", re.DOTALL)
# With a tag or an owner, and so not a path.
_IMAGE = re.compile(r"(?=\w)[\w./-]{0,200}(vllm[\w./-]*:[\w.-]+|/vllm[\w.-]*)")
_LONG_NAMES = {"e": "env", "v": "volume", "net": "network"}
_UNKNOWN = "unknown"

Options = dict[str, list[Node]]


def read_runs(outer: Workload, setting: Setting) -> Iterator[Workload]:
    """Each container that the workload's own commands start."""
    for container in (each for pod in outer.pods for each in pod.containers):
        for command in container.commands:
            if (start := command.first_of_docker_run) is not None:
                options, words = _split([*map(_node, command.words[start:])])
                if words:
                    yield _workload(outer, setting, command, options, *words)


def _node(word: Word) -> Node:
    """A word on its own line. What only the shell knows is written as `$(NAME)`."""
    text = word.text
    if not word.known:
        text = re.sub(r"\$\{(\w+)[^}]*\}|\$(\w+)", r"$(\1\2)", text)
        # A script for the container is read in its turn.
        if not (REFERENCE.search(text) or re.search(r"vllm\s", text)):
            text = "".join(text.partition("=")[:2]) * ("=" in text) + f"$({_UNKNOWN})"
    return word.node.on_line(word.line()).made(text)


def _split(words: list[Node]) -> tuple[Options, list[Node]]:
    """The options by their long names, and then the image with its arguments."""
    options: Options = {}
    rest = iter(enumerate(words))
    for index, word in rest:
        if word.text.startswith("--"):
            name, _, text = word.text[2:].partition("=")
        elif short := _SHORT.fullmatch(word.text):
            name, text = short[1] or "", short[2] or ""
        elif word.text.startswith("$(") and _has_image(words[index + 1 :]):
            name, text = _UNKNOWN, word.text
        else:
            return options, words[index:]
        if name and name not in _SWITCHES:
            value = word.made(text) if text else next(rest, (0, word))[1]
            options.setdefault(_LONG_NAMES.get(name, name), []).append(value)
    return options, []


def _has_image(words: list[Node]) -> bool:
    return any(_IMAGE.fullmatch(word.text) for word in words)


def _workload(
    outer: Workload,
    setting: Setting,
    command: Command,
    options: Options,
    image: Node,
    *args: Node,
) -> Workload:
    def last(name: str) -> Node:
        return options.get(name, [image.made(None)])[-1]

    gpus = _count(last("gpus").text)
    mounted = (v.text for n in ("volume", "mount", "tmpfs") for v in options.get(n, ()))
    mounts, volumes = shared_memory(last("shm-size"))
    container = {
        "name": last("name"),
        "image": image,
        "command": [last("entrypoint")] if last("entrypoint").text else [],
        "args": list(args),
        "env": [_variable(each, command) for each in options.get("env", ())],
        "envFrom": [{}] if options.keys() & {"env-file", _UNKNOWN} else [],
        "resources": {"limits": {"nvidia.com/gpu": last("gpus").made(gpus)}},
        "volumeMounts": mounts,
        IN_A_BRANCH: None if command.surely_runs else True,
    }
    spec = {
        "containers": [container],
        "volumes": volumes,
        "hostIPC": last("ipc").text not in ("", "private", "shareable")
        or bool(options.keys() & {"pod", _UNKNOWN})
        or any("/dev/shm" in each for each in mounted),
        "hostNetwork": last("network").text == "host",
    }
    pods = setting.pods(image.made(spec))
    return Workload(outer.node, pods, platform=Platform.DOCKER, counts_gpus=bool(gpus))


def _variable(item: Node, command: Command) -> dict[str, Any]:
    name, equals, text = item.text.partition("=")
    if not equals:
        own = command.env.get(name)
        text = own.text if own and own.known else f"$({_UNKNOWN})"
    return {"name": name, "value": item.made(text)}


def _count(gpus: str) -> int | None:
    """How many `--gpus` gives, unless that depends on the host."""
    if listed := re.fullmatch(r'"?device=(\d+(?:,\d+)*)"?', gpus):
        return listed[1].count(",") + 1
    return whole_number(gpus.removeprefix("count="))
