"""Says what could not be checked."""

import re
from collections.abc import Iterator, Sequence

from stagewise.check.findings import Finding, finding
from stagewise.check.readers.documents import Node
from stagewise.check.readers.engines import Engine
from stagewise.check.readers.workloads import Platform, Workload

_SIZE_FLAG = re.compile(r"--(tensor|pipeline)[-_]parallel[-_]size")
_RETYPE = "Replace it with a space."
# As when it is given to ssh.
_QUOTED_RUN = re.compile(r"\b(docker|podman) run\b")
# As a command, or as the words of a list in YAML or JSON.
_SERVE = re.compile(r"""vllm[\s"',-]{1,80}serve\b""")


def check_sizes(engine: Engine) -> Iterator[Finding]:
    """Sizes that only the running engine knows."""
    sizes = {"tensor": engine.tp, "pipeline": engine.pp}
    if unknown := [kind for kind, size in sizes.items() if size is None]:
        yield finding(
            engine.value(f"--{unknown[0]}-parallel-size") or engine.start,
            False,
            "unknown-size",
            f"The {' and the '.join(unknown)} parallel size cannot be told from this "
            "file, so the GPUs and the layout are not checked in full.",
            "Pass any file that sets it, or check a copy with the numbers filled in.",
        )


def check_annotations(document: Node) -> Iterator[Finding]:
    """An engine that some controller makes from an annotation."""
    for node in document.walk():
        for name, value in node.get("annotations").fields.items():
            # That one is kubectl's copy of the object itself.
            if "last-applied" not in name and _SERVE.search(value.text):
                cause = f"Not checked, as the annotation {name} holds this engine."
                cure = "Check the pods that it creates."
                yield finding(value, False, "unread-object", cause, cure)


def check_found(
    documents: Sequence[Node], engines: Sequence[Engine]
) -> Iterator[Finding]:
    """A run that has checked no engine at all."""
    if not engines:
        cause = "No vLLM engine was found, so none was checked."
        cure = "Pass the file that has its command, with any ConfigMap that it mounts."
        yield finding(documents[0], False, "no-engine", cause, cure)


def check_unread(document: Node) -> Iterator[Finding]:
    """An object without a pod template that has vLLM's image or flags in it."""
    for node in document.get("spec").walk():
        if "vllm" in node.get("image").text or _SIZE_FLAG.search(node.text):
            kind = document.get("kind")
            cause = "Not checked, as no pod template was found in this object."
            cure = "Check the pods that it creates."
            yield finding(kind, False, "unread-object", cause, cure)
            return


def check_unfound(workload: Workload, engines: Sequence[Engine]) -> Iterator[Finding]:
    """A container that seems to run vLLM in a way that we could not follow."""
    cause = "Not checked, as it is unclear how this runs vllm serve."
    cure = "Pass any ConfigMap that it mounts, or check a copy that calls it directly."
    for container in (each for pod in workload.pods for each in pod.containers):
        for word in (word for each in container.commands for word in each.words):
            if _QUOTED_RUN.search(word.text) and "vllm" in word.text:
                yield finding(word, False, "unread-object", cause, cure)
            if word.text.startswith("vllm\xa0serve"):
                joined = "A no-break space joins vllm to serve, so there is no command."
                yield finding(word, True, "split-command", joined, _RETYPE)
        if any(command.first_of_docker_run for command in container.commands):
            continue
        if not any(engine.container is container for engine in engines):
            words = *container.node.get("command"), *container.node.get("args")
            places = [node for node in words if "vllm serve" in node.text]
            if not engines and container.gpus and "vllm" in container.image.text:
                places = places or [container.image]
            is_docker = workload.platform is Platform.DOCKER
            if is_docker and not re.search("sglang|trt|tensorrt", container.image.text):
                places = places or [w for w in words if _SIZE_FLAG.search(w.text)][:1]
            for node in places:
                yield finding(node, False, "unread-object", cause, cure)
