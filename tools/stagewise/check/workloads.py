"""The pods and containers that a Kubernetes object would create."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from stagewise.check import shell
from stagewise.check.documents import Node
from stagewise.check.findings import Word
from stagewise.check.release import Release, split_image
from stagewise.check.variables import MAX_VALUE, MORE, REFERENCE

_TEMPLATED = {"Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"}
_RAY_SPECS = {
    "RayCluster": ("spec",),
    "RayClusterFleet": ("spec", "template", "spec"),
}
_PIP_OPTIONS_WITH_VALUE = {
    *("-r", "-c", "-i", "-f", "-t", "-p", "--requirement", "--constraint", "--target"),
    *("--index-url", "--extra-index-url", "--find-links", "--trusted-host", "--python"),
}


@dataclass
class Container:
    """One container of a pod template."""

    node: Node
    injected: Mapping[str, str]
    given_release: str | None

    @cached_property
    def env(self) -> dict[str, Word]:
        """Its variables, of which those from `valueFrom` are not known."""
        env = {name: Word(text, self.node) for name, text in self.injected.items()}
        if sources := self.node.get("envFrom"):
            env[MORE] = Word("", sources, known=False)
        for item in self.node.get("env"):
            value = _expand(item.get("value"), env)
            is_elsewhere = bool(item.get("valueFrom"))
            env[item.get("name").text] = (
                Word("", item, False) if is_elsewhere else value
            )
        return env

    @property
    def may_have_more_env(self) -> bool:
        """Whether variables come from a place that the manifest does not show."""
        return MORE in self.env or any(MORE in c.env for c in self.commands)

    @cached_property
    def commands(self) -> list[shell.Command]:
        """What it runs. With no `command`, that is an image's `vllm serve`."""
        program, args = (
            [_expand(item, self.env) for item in self.node.get(key)]
            for key in ("command", "args")
        )
        found = list(shell.commands(program + args, self.env))
        name = split_image(self.image.text)[0].rpartition("/")[2]
        is_engine = re.search("vllm|stagewise|llm-d-cuda", name) and not re.search(
            "router|proxy|bench", name
        )
        is_bare = not program and [c.words for c in found] == [args]
        if is_engine and is_bare and not {"vllm", "ray"} & {*found[0].names[:1]}:
            entry = [Word(text, self.node.get("args")) for text in ("vllm", "serve")]
            return [shell.Command(entry + args, self.env)]
        return found

    @property
    def image(self) -> Node:
        """Its `image` field."""
        return self.node.get("image")

    @property
    def is_ours(self) -> bool:
        """Whether its image is named as one of stagewise."""
        return "stagewise" in self.image.text

    @cached_property
    def release(self) -> Release:
        """Its vLLM."""
        changed = any(map(_may_change_the_image, self.commands))
        return Release.of(self.image.text, self.given_release, changed)

    @cached_property
    def packages(self) -> dict[str, Word]:
        """What its scripts install with pip, by the package's name."""
        found = {}
        for command in self.commands:
            names = command.names
            if "install" in names and {"pip", "pip3"} & {*names}:
                words = command.words[names.index("install") :]
                for before, word in zip(words, words[1:]):
                    match = re.match(r"[A-Za-z][\w.-]*", word.text)
                    if match and before.text not in _PIP_OPTIONS_WITH_VALUE:
                        found[match[0].lower().replace("_", "-")] = word
        return found

    @property
    def gpu_field(self) -> Node | None:
        """Where it asks for GPUs."""
        resources = self.node.get("resources")
        fields = resources.get("requests").fields | resources.get("limits").fields
        return next((fields[name] for name in fields if name.endswith("/gpu")), None)

    @property
    def gpus(self) -> int:
        """How many GPUs it asks for."""
        return self.gpu_field.number() if self.gpu_field else 0


@dataclass
class Pod:
    """A pod template, and how many of it work together."""

    spec: Node
    containers: list[Container]
    count: int

    @property
    def main(self) -> Container:
        """The container with the most GPUs, or else the first."""
        return max(self.containers, key=lambda container: container.gpus)


@dataclass
class Workload:
    """An object that runs pods. In a cluster, the first pod is the head."""

    node: Node
    pods: list[Pod]

    @property
    def kind(self) -> str:
        """Its Kubernetes kind."""
        return self.node.get("kind").text

    @property
    def is_cluster(self) -> bool:
        """Whether its pods together make one engine."""
        return self.kind == "LeaderWorkerSet" or self.is_kuberay

    @property
    def is_kuberay(self) -> bool:
        """Whether KubeRay starts Ray in its pods."""
        return self.kind in _RAY_SPECS


def _may_change_the_image(command: shell.Command) -> bool:
    """Whether it patches vLLM, or installs what the manifest does not show."""
    names = {*command.names}
    scripts = {name for name in names if name.endswith(".sh")} - {
        "multi-node-serving.sh"
    }
    from_a_file = "install" in names and {"-r", "--requirement"} & names
    return bool(scripts or from_a_file or {"apply", "apply.py", "patch"} & names)


def read_workload(document: Node, release: str | None) -> Workload | None:
    """The workload that a document describes, if it is one."""
    pods = []
    for spec, count, injected in _templates(document):
        containers = [
            Container(node, injected, release) for node in spec.get("containers")
        ]
        if containers:
            pods.append(Pod(spec, containers, count))
    return Workload(document, pods) if pods else None


def _templates(document: Node) -> Iterator[tuple[Node, int, dict[str, str]]]:
    kind, spec = document.get("kind").text, document.get("spec")
    if kind == "Pod":
        yield spec, 1, {}
    elif kind in _TEMPLATED:
        yield spec.get("template", "spec"), spec.get("replicas").number(1), {}
    elif kind == "LeaderWorkerSet":
        group = spec.get("leaderWorkerTemplate")
        size, leader = group.get("size").number(1), group.get("leaderTemplate", "spec")
        injected = {"LWS_GROUP_SIZE": str(size)}
        yield leader, 1, injected
        yield group.get("workerTemplate", "spec"), size - bool(leader), injected
    elif kind in _RAY_SPECS:
        cluster = document.get(*_RAY_SPECS[kind])
        yield cluster.get("headGroupSpec", "template", "spec"), 1, {}
        for group in cluster.get("workerGroupSpecs"):
            count = max(group.get(key).number() for key in ("replicas", "minReplicas"))
            if cluster.get("enableInTreeAutoscaling").is_true:
                count = group.get("maxReplicas").number(1 << 20)
            count *= group.get("numOfHosts").number(1)
            yield group.get("template", "spec"), count, {}


def _expand(node: Node, env: Mapping[str, Word]) -> Word:
    """Kubernetes replaces `$(NAME)` itself, before any shell sees it."""
    room = MAX_VALUE

    def value(match: re.Match[str]) -> str:
        nonlocal room
        word = env.get(match[1])
        if not (word and word.known and len(word.text) < room):
            return match[0]
        room -= len(word.text)
        return word.text

    text = REFERENCE.sub(value, node.text)
    return Word(text, node, not REFERENCE.search(text))
