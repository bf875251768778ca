"""The pods and containers that a file would start, in Kubernetes' terms."""

import enum
import itertools
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from stagewise.check.findings import Word
from stagewise.check.readers import shell
from stagewise.check.readers.documents import Node
from stagewise.check.readers.variables import MAX_VALUE, MORE, REFERENCE
from stagewise.check.release import Release, split_image
from stagewise.errors import StagewiseError

MAX_COMMANDS = 20_000
# A container's fields for what Kubernetes has no word for: a script that runs before
# its command, and that it may not be started at all.
SET_UP, IN_A_BRANCH = "a script that runs first", "in a branch"
_PROGRAM = re.compile(r"vllm|ray|python[\d.]*")

# How a pod asks for an accelerator whose chips are not counted as GPUs are.
_OTHER_CHIPS = re.compile(r"/(tpu|gaudi|neuron|mig-|xe$|i915|[Aa]scend)")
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
    spec: Node
    config_maps: Mapping[str, Node]

    @cached_property
    def env(self) -> dict[str, Word]:
        """Its variables, of which those from `valueFrom` are not known."""
        env = {name: Word(text, self.node) for name, text in self.injected.items()}
        for source in self.node.get("envFrom"):
            name = source.get("configMapRef", "name").text
            if data := self.config_maps.get(name):
                prefix = source.get("prefix").text
                env |= {prefix + k: Word(v.text, v) for k, v in data.fields.items()}
            else:
                env[MORE] = Word("", source, known=False)
        for item in self.node.get("env"):
            value = _expand(item.get("value"), env)
            if source := item.get("valueFrom"):
                name, key = (
                    source.get("configMapKeyRef", k).text for k in ("name", "key")
                )
                found = self.config_maps.get(name, source).get(key)
                value = Word(found.text, found) if found else Word("", item, False)
            env[item.get("name").text] = value
        return env

    def _mounted_files(self) -> shell.Files:
        volumes = {
            v.get("name").text: v.get("configMap") for v in self.spec.get("volumes")
        }
        files = {}
        for mount in self.node.get("volumeMounts"):
            volume = volumes.get(mount.get("name").text)
            if not volume or not (
                data := self.config_maps.get(volume.get("name").text)
            ):
                continue
            items = {i.get("path").text: i.get("key").text for i in volume.get("items")}
            folder, only = mount.get("mountPath").text, mount.get("subPath").text
            for name, key in (items or {key: key for key in data.fields}).items():
                if (text := data.get(key)) and only in ("", name):
                    path = folder if only else f"{folder}/{name}"
                    files[posixpath.normpath(path)] = Word(text.text, text)
        return files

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
        files = self._mounted_files()
        surely = not self.node.get(IN_A_BRANCH)
        commands = shell.commands(program + args, self.env, files, surely=surely)
        found = list(itertools.islice(commands, MAX_COMMANDS + 1))
        if len(found) > MAX_COMMANDS:
            raise StagewiseError(
                "too-large",
                f"{self.node.source.name}:{self.node.line()}: this runs more than "
                f"{MAX_COMMANDS:,} commands. Pass only the part that starts vLLM.",
            )
        name = split_image(self.image.text)[0].rpartition("/")[2]
        is_engine = re.search("vllm|stagewise|llm-d-cuda", name) and not re.search(
            "router|proxy|bench", name
        )
        is_bare = not program and [c.words for c in found] == [args]
        if is_engine and is_bare and not _PROGRAM.fullmatch(found[0].names[0]):
            entry = [Word(text, self.node.get("args")) for text in ("vllm", "serve")]
            return [shell.Command(entry + args, self.env, surely, files)]
        return found

    @cached_property
    def _with_set_up(self) -> list[shell.Command]:
        script = self.node.get(SET_UP)
        words = [Word(text, script) for text in ("bash", "-c", script.text)]
        before = itertools.islice(shell.commands(words, self.env, {}), MAX_COMMANDS)
        return [*before, *self.commands]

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
        return Release.of(self.image.text, self.given_release, self.may_be_changed)

    @cached_property
    def may_be_changed(self) -> bool:
        """Whether its script may patch the image's vLLM."""
        return any(map(_may_change_the_image, self._with_set_up))

    @cached_property
    def packages(self) -> dict[str, Word]:
        """What its scripts install with pip, by the package's name."""
        found = {}
        for command in self._with_set_up:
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
        fields = self._resources
        return next((fields[name] for name in fields if name.endswith("/gpu")), None)

    @property
    def _resources(self) -> dict[str, Node]:
        resources = self.node.get("resources")
        return resources.get("requests").fields | resources.get("limits").fields

    @property
    def has_other_chips(self) -> bool:
        """Whether it asks for TPUs, Gaudis or the like."""
        return any(map(_OTHER_CHIPS.search, self._resources))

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


class Shape(enum.Enum):
    """What a workload's pods are to each other."""

    # Each pod is an engine of its own.
    REPLICAS = enum.auto()
    # Together they make one engine, and the first is the head.
    GROUP = enum.auto()
    # The same, with Ray started by KubeRay.
    KUBERAY = enum.auto()


class Platform(enum.Enum):
    """What starts a workload."""

    KUBERNETES = enum.auto()
    # An operator that adds shared memory and variables of its own.
    OPERATOR = enum.auto()
    COMPOSE = enum.auto()
    DOCKER = enum.auto()
    SCRIPT = enum.auto()


@dataclass
class Workload:
    """Pods that belong together.

    Attributes:
        node: The document that describes it.
        names: What it and its parents are called, which may hint at its role.
        replicas: How many copies of it run.
        counts_gpus: Whether its pods show all the GPUs that an engine gets.
    """

    node: Node
    pods: list[Pod]
    shape: Shape = Shape.REPLICAS
    platform: Platform = Platform.KUBERNETES
    names: tuple[str, ...] = ()
    replicas: int = 1
    counts_gpus: bool = True

    @property
    def is_cluster(self) -> bool:
        """Whether its pods together make one engine."""
        return self.shape is not Shape.REPLICAS

    @property
    def is_kuberay(self) -> bool:
        """Whether KubeRay starts Ray in its pods."""
        return self.shape is Shape.KUBERAY


@dataclass(frozen=True)
class Setting:
    """What all files of a run share.

    Attributes:
        release: The vLLM release, if the user has given it.
        config_maps: The `data` of each, by name.
    """

    release: str | None
    config_maps: Mapping[str, Node]

    def pods(self, spec: Node, count: int = 1, **injected: str) -> list[Pod]:
        """The pod of a spec, or none if that has no container."""
        containers = [
            Container(node, injected, self.release, spec, self.config_maps)
            for node in spec.get("containers")
        ]
        return [Pod(spec, containers, count)] if containers else []


def _may_change_the_image(command: shell.Command) -> bool:
    """Whether it patches vLLM, or installs what the manifest does not show."""
    names = {*command.names}
    scripts = {name for name in names if name.endswith(".sh")} - {
        "multi-node-serving.sh"
    }
    from_a_file = "install" in names and {"-r", "--requirement"} & names
    return bool(scripts or from_a_file or {"apply", "apply.py", "patch"} & names)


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
