"""Finds the vLLM servers among a workload's commands, and reads their flags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stagewise.check.findings import Word
from stagewise.check.readers.documents import json_object, whole_number
from stagewise.check.readers.operators import as_flags
from stagewise.check.readers.shell import Command, find_file
from stagewise.check.readers.workloads import Container, Pod, Workload

_DYNAMO = "dynamo.vllm"
_MODULES = {"vllm.entrypoints.openai.api_server", _DYNAMO}
_LAUNCHERS = {"vllm", "vllm.entrypoints.cli.main"}
_ONLY_MENTION = {"echo", "printf", "pgrep", "pkill", "grep"}


@dataclass(frozen=True)
class Flag:
    """One flag as typed, and the long names that vLLM's parser would match to it."""

    word: Word
    typed: str
    matches: list[str]
    key: str
    value: Word | None


@dataclass
class Engine:
    """One vLLM server."""

    workload: Workload
    pod: Pod
    container: Container
    command: Command
    start: Word
    args: list[Word]

    @cached_property
    def flags(self) -> list[Flag]:
        """Its flags, in order, after those in its `--config` file."""
        return self._read(self._config or []) + self._read(self.args)

    @cached_property
    def _config(self) -> list[Word] | None:
        """The arguments in its `--config` file, if we can see one."""
        for flag in self._read(self.args):
            if flag.matches == ["--config"] and flag.value:
                file = find_file(self.command.files, flag.value)
                settings = file and file.node.made(file.text).parsed()
                if file and settings and settings.fields:
                    texts = (each.text for each in as_flags(settings))
                    return [_word_in(file, text) for text in texts]
        return None

    def _read(self, args: list[Word]) -> list[Flag]:
        known, flags = self.container.release.flags, []
        for word, after in zip(args, [*args[1:], None]):
            if not re.match(r"--?[A-Za-z]", word.text) or word.text.startswith("-O"):
                continue
            name, equals, text = word.text.partition("=")
            name, _, key = name.partition(".")
            name = name.replace("_", "-")
            value = replace(word, text=text) if equals else after
            if name in known:
                matches = [known[name]]
            else:
                matches = sorted({known[n] for n in known if n.startswith(name)})
            if word.known or equals:
                flags.append(Flag(word, name, matches, key, value))
        return flags

    def value(self, name: str) -> Word | None:
        """The value that vLLM would take for a long flag."""
        values = [flag.value for flag in self.flags if flag.matches == [name]]
        return values[-1] if values else None

    def has(self, *names: str) -> bool:
        """Whether any of these long flags is given."""
        return any(flag.matches == [name] for flag in self.flags for name in names)

    @cached_property
    def may_have_more_flags(self) -> bool:
        """Whether a file or a variable may add flags that we cannot see."""
        values = {id(flag.value) for flag in self.flags}
        loose = (w for w in self.args[1:] if not w.known and w.text.startswith("$"))
        is_unseen = self.has("--config") and self._config is None
        return is_unseen or any(id(word) not in values for word in loose)

    def text(self, name: str, default: str = "") -> str | None:
        """A flag's value, or None if only the running pod knows it."""
        if (word := self.value(name)) is None:
            return None if self.may_have_more_flags else default
        return word.text if word.known else None

    def size(self, name: str, default: int = 1) -> int | None:
        """A numeric flag, or None if only the running pod knows it."""
        if (word := self.value(name)) is None:
            return None if self.may_have_more_flags else default
        return whole_number(word.text) if word.known else None

    @property
    def is_dynamo(self) -> bool:
        """Whether Dynamo runs it, which has flags of its own."""
        return self.start.text == _DYNAMO

    @cached_property
    def role(self) -> str:
        """`prefill` or `decode`; `either` if it could be both; or else `single`."""
        given = [config.get("kv_role") for _, config in self.connectors]
        for kv_role, role in ("kv_producer", "prefill"), ("kv_consumer", "decode"):
            if kv_role in given:
                return role
        words = " ".join(word.text for word in self.args) if self.is_dynamo else ""
        if match := re.search(
            r"--(?:disaggregation-mode[= ]|is-)(prefill|decode)", words
        ):
            return match[1]
        if not (self.connector("Nixl") or self.connector("Mooncake") or self.is_dynamo):
            return "single"
        return self.named_role or ("single" if self.is_dynamo else "either")

    @cached_property
    def named_role(self) -> str | None:
        """`prefill` or `decode`, if the names around it say one of them."""
        for name in reversed(
            [*self.workload.names, self.container.node.get("name").text]
        ):
            if len(hints := {*re.findall("prefill|decode", name.lower())}) == 1:
                return str(hints.pop())
        return None

    @property
    def tp(self) -> int | None:
        """Its tensor parallel size."""
        return self.size("--tensor-parallel-size")

    @property
    def pp(self) -> int | None:
        """Its pipeline parallel size."""
        return self.size("--pipeline-parallel-size")

    @property
    def workers(self) -> int:
        """TP x PP, or as much of it as is known."""
        return (self.tp or 1) * (self.pp or 1)

    @property
    def local_dp(self) -> int:
        """How many data-parallel ranks certainly run in this container."""
        spread = ("rank", "address", "backend", "external-lb", "hybrid-lb")
        if self.has("--data-parallel-size-local"):
            return self.size("--data-parallel-size-local") or 0
        if self.has("--nnodes", *(f"--data-parallel-{each}" for each in spread)):
            return 1
        return self.size("--data-parallel-size") or 1

    @property
    def uses_ray(self) -> bool:
        """Whether its workers are Ray actors."""
        flags = "--data-parallel-backend", "--distributed-executor-backend"
        if backends := [word for word in map(self.value, flags) if word]:
            return any(word.text == "ray" or not word.known for word in backends)
        # Before 0.35.0, vLLM may turn to Ray by itself when the node is too small.
        release = self.container.release
        by_itself = release.is_old or not release.is_exact
        too_small = 0 < self.container.gpus < self.workers and not self.has("--nnodes")
        return by_itself and too_small and self.workload.is_cluster

    @property
    def model(self) -> Word | None:
        """The model that it serves."""
        first = [word for word in self.args[:1] if not word.text.startswith("-")]
        return first[0] if first else self.value("--model")

    def settings(self, name: str) -> tuple[Word, dict[str, Any]]:
        """The place of a flag that takes JSON, and its fields, in any spelling."""
        config: dict[str, Any] = {}
        at = self.start
        for flag in self.flags:
            if flag.matches == [name] and flag.value:
                at = flag.word
                given = {flag.key: flag.value.text} if flag.key else None
                config |= given or json_object(flag.value.text) or {}
        return at, config

    @cached_property
    def connectors(self) -> list[tuple[Word, dict[str, Any]]]:
        """Its KV connectors, with those inside a `MultiConnector`."""
        at, config = self.settings("--kv-transfer-config")
        extra = config.get("kv_connector_extra_config")
        inner = extra.get("connectors") if isinstance(extra, dict) else None
        configs = [config, *(inner if isinstance(inner, list) else ())]
        return [(at, c) for c in configs if isinstance(c, dict) and "kv_connector" in c]

    def connector(self, prefix: str) -> tuple[Word, dict[str, Any]] | None:
        """The first connector whose name starts so."""
        named = (
            c for c in self.connectors if str(c[1]["kv_connector"]).startswith(prefix)
        )
        return next(named, None)


def _word_in(file: Word, text: str) -> Word:
    """A word that a file gives rise to, on the first line that has it."""
    source = file.text.encode(errors="replace")
    start = max(source.find(text.lstrip("-").encode(errors="replace")), 0)
    return Word(text, file.node, "$" not in text, (source, start, len(source)))


def find_engines(workload: Workload) -> Iterator[Engine]:
    """The servers that its containers start."""
    for pod in workload.pods:
        for container in pod.containers:
            for command in container.commands:
                if command.first_of_docker_run:
                    continue
                if (start := _first_argument(command.names)) is not None:
                    words = command.words
                    at, args = words[start - 1], words[start:]
                    yield Engine(workload, pod, container, command, at, args)


def _first_argument(names: list[str]) -> int | None:
    if names[0] not in _ONLY_MENTION:
        for i, name in enumerate(names):
            if name in _MODULES:
                return i + 1
            if name in _LAUNCHERS and names[i + 1 : i + 2] == ["serve"]:
                return i + 2
    return None
