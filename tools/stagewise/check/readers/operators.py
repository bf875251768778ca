"""The pods of the objects for which an operator writes the command itself."""

import json
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from stagewise.check.readers.documents import Node
from stagewise.check.readers.workloads import Platform, Setting, Workload

Reader = Callable[[Node, Setting], Iterator[Workload]]


def as_flags(settings: Node) -> list[Node]:
    """A mapping of settings as vLLM's `--config` turns it into arguments."""
    words: list[Node] = []
    for key, value in settings.fields.items():
        if not value or value.text.lower() == "false":
            continue
        words.append(value.made(f"--{key}"))
        if value.fields:
            words.append(value.made(json.dumps(value.plain)))
        elif value.text.lower() not in ("true", ""):
            words.append(value)
        words += value
    return words


def ray_serve_containers(config: Node) -> Iterator[dict[str, Any]]:
    """For each model of a Ray Serve configuration, a container that does the same."""
    for application in config.get("applications"):
        args = application.get("args")
        legs = ((role, args.get(role)) for role in _RAY_SERVE_ROLES)
        for name, llm in (*(("", each) for each in args.get("llm_configs")), *legs):
            loading = llm.get("model_loading_config")
            if (
                model := loading.get("model_source").text
                or loading.get("model_id").text
            ):
                flags = (
                    "--distributed-executor-backend=ray",
                    *as_flags(llm.get("engine_kwargs")),
                )
                command = ["env", *_SET_BY_RAY, "vllm", "serve", model, *flags]
                yield {"name": name, "command": llm.made(command)}


def read_ray_serve(config: Node, setting: Setting) -> Iterator[Workload]:
    """The file that `serve run` takes."""
    for container in ray_serve_containers(config):
        at = container["command"]
        yield _workload(config, setting, at, container, spans_pods=True)


_RAY_SERVE_ROLES = ("prefill_config", "decode_config")
_SET_BY_RAY = [f"VLLM_NIXL_SIDE_CHANNEL_{each}=$(RAY)" for each in ("HOST", "PORT")]


def _workload(
    document: Node,
    setting: Setting,
    at: Node,
    container: dict[str, Any],
    *names: str,
    spec: Node | None = None,
    spans_pods: bool = False,
) -> Workload:
    """One container, which may also get variables that the object does not show."""
    container = container | {"envFrom": [*container.get("envFrom", ()), {}]}
    pod = at.made((spec.fields if spec else {}) | {"containers": [container]})
    return Workload(
        document,
        setting.pods(pod),
        platform=Platform.OPERATOR,
        names=names,
        replicas=at.get("replicas").number(1),
        counts_gpus=not spans_pods,
    )


def _gpus(count: Node) -> dict[str, Any]:
    return {"limits": {"nvidia.com/gpu": count}} if count else {}


def _main(pod: Node) -> Node:
    named = (c for c in pod.get("containers") if c.get("name").text == "main")
    return next(named, pod.made(None))


def _dynamo(document: Node, setting: Setting) -> Iterator[Workload]:
    spec = document.get("spec")
    shared = *spec.get("envs"), *spec.get("env")
    # In v1alpha1 they are `services`, and in v1beta1 `components`.
    components = [(each.get("name").text, each) for each in spec.get("components")]
    for name, service in [*spec.get("services").fields.items(), *components] or [
        ("", spec)
    ]:
        pod = service.get("podTemplate", "spec") or service.get("extraPodSpec")
        main, asked = _main(pod) or pod.get("mainContainer"), service.get("resources")
        count = asked.get("limits", "gpu") or asked.get("requests", "gpu")
        container = main.fields | {
            "command": main.get("command") or ["sh", "-c"],
            "env": [*shared, *service.get("envs"), *main.get("env")],
            "resources": _gpus(count) or main.get("resources"),
        }
        role = service.get("subComponentType").text or service.get("type").text
        spans = service.get("multinode", "nodeCount").number(1) > 1
        yield _workload(
            document,
            setting,
            service,
            container,
            name,
            role,
            spec=pod,
            spans_pods=spans,
        )


def _kserve(document: Node, setting: Setting) -> Iterator[Workload]:
    spec = document.get("spec")
    roles = {"decode": spec, "prefill": spec.get("prefill")}
    for role, part in roles.items() if roles["prefill"] else [("", spec)]:
        pod = part.get("template")
        main = _main(pod)
        container: dict[str, Any] = dict(main.fields)
        if not main.get("command"):
            variables = {v.get("name").text: v.get("value") for v in main.get("env")}
            more = variables.get("VLLM_ADDITIONAL_ARGS") or part.made("")
            sizes = [
                f"--{kind}-parallel-size={size}"
                for kind in ("tensor", "pipeline")
                if (size := part.get("parallelism", kind).number())
            ]
            # It is given to `eval`, so quotes in it count and line ends do not.
            words = ["vllm serve /mnt/models", *sizes, more.text.replace("\n", " ")]
            words += (shlex.quote(arg.text) for arg in main.get("args"))
            container |= {
                "command": ["sh", "-c", more.made(" ".join(words))],
                "args": None,
            }
        spans = bool(part.get("worker")) or not main
        yield _workload(
            document, setting, part, container, role, spec=pod, spans_pods=spans
        )


def _model_booster(document: Node, setting: Setting) -> Iterator[Workload]:
    spec = document.get("spec")
    for backend in (spec.get("backend"), *spec.get("backends")):
        if not backend.get("type").text.lower().startswith("vllm"):
            continue
        for worker in backend.get("workers"):
            model = backend.get("modelURI").text or "model"
            container = {
                "image": worker.get("image"),
                "command": ["vllm", "serve", model, *as_flags(worker.get("config"))],
                "env": backend.get("env"),
                "resources": worker.get("resources"),
            }
            role, spans = worker.get("type").text, worker.get("pods").number(1) > 1
            yield _workload(
                document, setting, worker, container, role, spans_pods=spans
            )


def _vllm_runtime(document: Node, setting: Setting) -> Iterator[Workload]:
    model, config, deployment = (
        document.get("spec", key) for key in ("model", "vllmConfig", "deploymentConfig")
    )
    settings = {
        "tensor-parallel-size": config.get("tensorParallelSize"),
        "dtype": model.get("dtype"),
    }
    flags = *as_flags(config.made(settings)), *config.get("extraArgs")
    image = deployment.get("image")
    parts = image.get("registry").text, image.get("name").text
    container = {
        "image": image.made("/".join(filter(None, parts))),
        "command": ["vllm", "serve", model.get("modelURL"), *flags],
        "env": config.get("env"),
        "resources": _gpus(deployment.get("resources", "gpu")),
    }
    name = document.get("metadata", "name").text
    yield _workload(document, setting, deployment, container, name)


def _kubeai(document: Node, setting: Setting) -> Iterator[Workload]:
    """Its GPUs are in a profile that the operator's own settings define."""
    spec = document.get("spec")
    if spec.get("engine").text.lower() == "vllm":
        # The operator fetches a model from anywhere but the hub into a folder.
        url = spec.get("url")
        model = url.text[5:] if url.text.startswith("hf://") else "/model"
        container = {
            "image": spec.get("image"),
            "command": ["vllm", "serve", url.made(model), *spec.get("args")],
            "env": [{"name": k, "value": v} for k, v in spec.get("env").fields.items()],
        }
        name = document.get("metadata", "name").text
        yield _workload(document, setting, spec, container, name, spans_pods=True)


READERS: dict[str, Reader] = {
    "DynamoGraphDeployment": _dynamo,
    "DynamoComponentDeployment": _dynamo,
    "LLMInferenceService": _kserve,
    "Model": _kubeai,
    "ModelBooster": _model_booster,
    "VLLMRuntime": _vllm_runtime,
}
