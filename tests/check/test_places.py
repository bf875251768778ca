"""`stagewise check` finds an engine wherever it is, and knows which engines pair."""

import json

import pytest
import yaml

from tests.check.test_manifests import (
    HOST,
    LMCACHE,
    OURS,
    STOCK,
    container,
    deployment,
    named,
    nixl,
    pod,
    serve,
)

BOTH = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"})
AWAY = [{"name": HOST, "value": "a"}]


def engine(flags, **options):
    return pod(container(f"vllm serve m {flags}", **options))


def ray(gpus):
    template = pod({"image": OURS, "resources": {"limits": {"nvidia.com/gpu": gpus}}})
    workers = [{"replicas": 1, "template": template}]
    return {"headGroupSpec": {"template": template}, "workerGroupSpecs": workers}


def dynamo(flags, **fields):
    main = {"image": OURS, "args": [f"python3 -m dynamo.vllm --model m {flags}"]}
    resources = {"limits": {"gpu": "2"}}
    return {"resources": resources, "extraPodSpec": {"mainContainer": main}, **fields}


def kserve(tp, flags):
    env = [*AWAY, {"name": "VLLM_ADDITIONAL_ARGS", "value": flags}]
    main = {"name": "main", "env": env, "resources": {"limits": {"nvidia.com/gpu": 4}}}
    return {"parallelism": {"tensor": tp}, "template": {"containers": [main]}}


def booster(role, **config):
    config["kv-transfer-config"] = BOTH
    resources = {"limits": {"nvidia.com/gpu": 4}}
    return {"type": role, "image": OURS, "config": config, "resources": resources}


ROLES = [
    {"name": name, "template": engine(f"{flags} {nixl('kv_both')}", env={HOST: "a"})}
    for name, flags in [("prefill", "-tp 4"), ("decode", "-pp 2")]
]
LLM = {
    "model_loading_config": {"model_id": "m"},
    "engine_kwargs": {"tensor_parallel_size": 8, "enforce_eager": True},
}
SERVE = yaml.safe_dump({"applications": [{"args": {"llm_configs": [LLM]}}]})
# By kind: the spec, its engines, and the codes of its errors.
OBJECTS = {
    "StormService": (
        {"template": {"spec": {"roles": ROLES}}},
        "prefill:4x1 decode:1x2",
        "",
    ),
    "CronJob": ({"jobTemplate": {"spec": {"template": engine("")}}}, "single:1x1", ""),
    "Model": ({"engine": "VLLM", "url": "hf://m", "args": ["-pp=2"]}, "single:1x2", ""),
    "InHouse": ({"a": [{"b": engine("-tp 16")}]}, "single:16x1", "too-few-gpus"),
    "RoleBasedGroup": (
        {
            "roles": [
                {
                    "leaderWorkerPattern": {
                        "size": 2,
                        "template": engine("-tp 16 --nnodes 2"),
                    }
                }
            ]
        },
        "single:16x1",
        "",
    ),
    "ModelServing": (
        {
            "template": {
                "roles": [
                    {
                        "entryTemplate": engine(
                            "-tp 8 -pp 3 --distributed-executor-backend ray"
                        ),
                        "workerReplicas": 1,
                        "workerTemplate": pod(container("ray start")),
                    }
                ]
            }
        },
        "single:8x3",
        "too-few-gpus",
    ),
    "RayJob": (
        {
            "entrypoint": "vllm serve m -tp 8 --distributed-executor-backend ray",
            "rayClusterSpec": ray(4),
        },
        "single:8x1",
        "",
    ),
    "RayService": (
        {"serveConfigV2": SERVE, "rayClusterConfig": ray(2)},
        "single:8x1",
        "too-few-gpus",
    ),
    "DynamoGraphDeployment": (
        {
            "services": {
                "A": dynamo("--is-prefill-worker -tp 2"),
                "B": dynamo(
                    "-tp 4", subComponentType="decode", multinode={"nodeCount": 2}
                ),
            }
        },
        "prefill:2x1 decode:4x1",
        "",
    ),
    "LLMInferenceService": (
        kserve(2, nixl("kv_both"))
        | {"prefill": kserve(4, f"{nixl('kv_both')}\n--kv-cache-dtype fp8")},
        "decode:2x1 prefill:4x1",
        "pair-mismatch",
    ),
    "ModelBooster": (
        {
            "backend": {
                "type": "vLLMDisaggregated",
                "env": AWAY,
                "workers": [
                    booster("prefill", **{"tensor-parallel-size": 8}),
                    booster("decode", **{"enforce-eager": ""}),
                ],
            }
        },
        "prefill:8x1 decode:1x1",
        "too-few-gpus",
    ),
    "VLLMRuntime": (
        {
            "model": {"modelURL": "m"},
            "vllmConfig": {"tensorParallelSize": 2, "extraArgs": ["--swap-space=1"]},
            "deploymentConfig": {"resources": {"gpu": "2"}, "image": {"name": OURS}},
        },
        "single:2x1",
        "rejected-flag",
    ),
}
COMPOSE = f"""\
services:
  prefill:
    image: {OURS}
    command: ["${{MODEL}}", -tp, "${{CARDS:-2}}", --kv-transfer-config, '{BOTH}']
    environment: [{HOST}=prefill]
    shm_size: 64mb
    gpus: all
  decode:
    image: {OURS}
    command: >-
      m -pp 2 --kv-transfer-config '{BOTH}'
    environment: {{{HOST}: decode}}
    ipc: host
    deploy: {{resources: {{reservations: {{devices: [{{count: 1}}]}}}}}}
"""
SLURM = """\
#!/bin/bash
#SBATCH --gres=gpu:h100:4
srun vllm serve m \\
  -tp 4 -pp 2
"""
ONE_HOST = f"""\
vllm serve m --port 1 {nixl("kv_producer")} &
vllm serve m --port 2 -tp 2 {nixl("kv_consumer")}
"""
DOCKER = f"""\
SHAPE="-tp 2"
sudo docker run -dit --rm --gpus '"device=0,1"' --shm-size=8g -p8000:8000 \\
  -e {HOST}=$(hostname -i) --name prefill {OURS} m $SHAPE {nixl("kv_both")}
podman container run --gpus 1 --entrypoint bash $MOUNTS {OURS} \\
  -c 'vllm serve m -pp 2'
docker run --gpus all -v /a:/b {OURS} m -tp 8 \\
  --swap-space 4
docker run redis
echo docker run {OURS} m
"""
SKY = """\
resources:
  accelerators: {A100: 2}
num_nodes: 2
envs: {STAGES: 3}
run: vllm serve m -tp $SKYPILOT_NUM_GPUS_PER_NODE -pp $STAGES --nnodes 2
"""


def served(role, **sizes):
    connector = {"kv_connector": "NixlConnector", "kv_role": role}
    return LLM | {"engine_kwargs": sizes | {"kv_transfer_config": connector}}


def component(role, flags, **fields):
    main = container(f"python3 -m dynamo.vllm --model m {flags}", 2, name="main")
    sidecar = {"name": "frontend", "image": "other"}
    return {"name": "a", "type": role, "podTemplate": pod(sidecar, main), **fields}


COMPONENTS = [
    component("prefill", "-pp 4"),
    component("decode", "-tp $WIDTH", multinode={"nodeCount": 2}),
]
GRAPH = {"components": COMPONENTS, "env": [{"name": "WIDTH", "value": "4"}]}
LEGS = {
    "prefill_config": served("kv_both", pipeline_parallel_size=2),
    "decode_config": served("kv_both", tensor_parallel_size=2),
}
FILES = {
    "docker.sh": (
        DOCKER,
        "prefill:2x1 single:1x2 single:8x1",
        "rejected-flag shared-memory too-few-gpus",
    ),
    "sky.yaml": (SKY, "single:2x3", "too-few-gpus"),
    "serve.yaml": (
        yaml.safe_dump({"applications": [{"args": LEGS}]}),
        "prefill:1x2 decode:2x1",
        "",
    ),
    "v1beta1.yaml": (
        yaml.safe_dump({"kind": "DynamoGraphDeployment", "spec": GRAPH}),
        "prefill:1x4 decode:4x1",
        "too-few-gpus",
    ),
    "compose.yaml": (COMPOSE, "prefill:2x1 decode:1x2", "shared-memory too-few-gpus"),
    "job": (SLURM, "single:4x2", "too-few-gpus"),
    "start.SH": (ONE_HOST, "prefill:1x1 decode:2x1", "port-clash"),
    **{
        f"{kind}.yaml": (
            yaml.safe_dump(json.loads(json.dumps({"kind": kind, "spec": spec}))),
            *rest,
        )
        for kind, (spec, *rest) in OBJECTS.items()
    },
}


def summary(report):
    engines = (f"{e['role']}:{e['tp']}x{e['pp']}" for e in report["engines"])
    assert {f["severity"] for f in report["findings"]} <= {"error"}
    return sorted(engines), sorted(f["code"] for f in report["findings"])


@pytest.mark.parametrize("as_on_windows", [False, True], ids=["lf", "bom-crlf"])
@pytest.mark.parametrize("name", FILES)
def test_engines_and_errors(stagewise, tmp_path, name, as_on_windows):
    text, engines, errors = FILES[name]
    how = {"encoding": "utf-8-sig", "newline": "\r\n"} if as_on_windows else {}
    (file := tmp_path / name).write_text(text, **how)
    status, report = stagewise("check", file)
    assert summary(report) == (sorted(engines.split()), errors.split())
    assert status == bool(errors)


def save(tmp_path, **documents):
    for name, document in documents.items():
        (tmp_path / name).write_text(yaml.safe_dump(json.loads(json.dumps(document))))
    return [tmp_path / name for name in documents]


def test_a_script_a_config_and_variables_in_another_files_config_map(
    stagewise, tmp_path
):
    data = {
        "run": 'vllm serve m --config /etc/c.yaml -pp "$PP"',
        "settings": "tensor-parallel-size: 4\npipeline-parallel-size: 8\nswap-space: 1",
        "PP": "2",
    }
    main = container(
        "exec /opt/start.sh",
        envFrom=[{"configMapRef": {"name": "c"}}],
        volumeMounts=[
            {"name": "script", "mountPath": "/opt/"},
            {"name": "all", "mountPath": "/etc/c.yaml", "subPath": "settings"},
        ],
    )
    items = [{"key": "run", "path": "start.sh"}]
    volumes = [
        {"name": "script", "configMap": {"name": "c", "items": items}},
        {"name": "all", "configMap": {"name": "c"}},
    ]
    files = save(
        tmp_path,
        engine=deployment(main, volumes=volumes),
        map={"kind": "ConfigMap", "metadata": {"name": "c"}, "data": data},
    )
    report = stagewise("check", *files)[1]
    assert summary(report) == (["single:4x2"], ["rejected-flag"])
    (found,) = report["findings"]
    assert "swap-space" in files[1].read_text().splitlines()[found["line"] - 1]


def test_each_engine_needs_one_peer_that_fits(stagewise, tmp_path):
    def leg(model, role):
        script = f"vllm serve {model} {nixl(role)}"
        return deployment(container(script, env={HOST: "a"}))

    roles = "kv_producer", "kv_consumer"
    files = save(tmp_path, **{m + r: leg(m, r) for m in "ab" for r in roles})
    assert stagewise("check", *files)[1]["findings"] == []
    (found,) = stagewise("check", *files[1:])[1]["findings"]
    assert found["file"] == str(files[1]) and "serves b, and this a" in found["cause"]


def test_a_trailing_comma_is_named_with_its_place(stagewise, tmp_path):
    files = save(tmp_path, m=serve("""--kv-transfer-config '{"a": 1,}'"""))
    (found,) = stagewise("check", *files)[1]["findings"]
    assert "a trailing comma" in found["cause"] and "column" in found["cause"]


def test_scripts_that_run_each_other(stagewise, tmp_path):
    script = "cat > /a <<'E'\n" + "/a\n" * 50 + "E\n/a"
    files = save(tmp_path, m=deployment(container(script)))
    assert stagewise("check", *files)[1]["error"]["code"] == "too-large"


def test_a_finding_in_docker_run_has_its_own_line(stagewise, tmp_path):
    (file := tmp_path / "run.sh").write_text(DOCKER)
    lines = {f["code"]: f["line"] for f in stagewise("check", file)[1]["findings"]}
    assert lines == {"too-few-gpus": 4, "shared-memory": 6, "rejected-flag": 7}


@pytest.mark.parametrize(
    "text",
    [
        '#!/bin/sh\ndocker run "$IMAGE" m --tensor-parallel-size 2',
        "#!/bin/sh\ndocker run a/server:1 --model m --tensor-parallel-size 2",
        f"#!/bin/sh\nssh node 'docker run {OURS} m'",
        "{kind: Model, spec: {predictor: {args: [--tensor-parallel-size=2]}}}",
    ],
)
def test_an_engine_that_cannot_be_read_is_pointed_out(stagewise, tmp_path, text):
    (file := tmp_path / "m").write_text(text)
    codes = {each["code"] for each in stagewise("check", file)[1]["findings"]}
    assert codes == {"unread-object", "no-engine"}


def test_names_give_roles_only_beside_a_peer(stagewise, tmp_path):
    both = named(LMCACHE, LMCACHE)
    for document, roles in (both, "prefill decode"), (both["items"][1], "single"):
        report = stagewise("check", *save(tmp_path, m=document))[1]
        assert [each["role"] for each in report["engines"]] == roles.split()


def test_each_command_sees_the_variables_of_its_time(stagewise, tmp_path):
    lines = [f"export V{n}={n}" for n in range(5000)]
    lines += f"export {HOST}=a", f"vllm serve m -tp $V2 {nixl('kv_producer')}"
    (file := tmp_path / "m.sh").write_text("\n".join([*lines, f"unset {HOST}"]))
    assert summary(stagewise("check", file)[1]) == (["prefill:2x1"], [])


SKY_ON_STOCK = f"""\
resources: {{image_id: "docker:{STOCK}", accelerators: tpu-v6e-8}}
setup: pip install "ray[default]"
run: vllm serve m -tp 8 --distributed-executor-backend ray
"""


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (f"docker -H a --debug run --ipc host {OURS} m --pp 2", "error misread-flag"),
        ("docker run $MORE vllm/vllm-openai m -tp 2", ""),
        (f"podman run --env-host --ipc=host {OURS} m -tp 2", ""),
        (f"podman run --pod a {OURS} m -tp 2", ""),
        (f"docker run a/vllm-runtime:1 python3 -m dynamo.vllm {nixl('kv_both')}", ""),
        (
            f'docker run --entrypoint sh {OURS} -c "vllm serve m --pp 2 --host $(a b)"',
            "error misread-flag",
        ),
        (
            f"if a; then docker run --gpus 1 --ipc host {OURS} m -tp 2; fi",
            "warning too-few-gpus",
        ),
        (SKY_ON_STOCK, ""),
    ],
)
def test_as_people_write_it(stagewise, tmp_path, text, found):
    (file := tmp_path / ("m.sh" if "\n" not in text else "m.yaml")).write_text(text)
    report = stagewise("check", file)[1]
    assert len(report["engines"]) == 1
    assert " ".join(f"{f['severity']} {f['code']}" for f in report["findings"]) == found


def test_a_lone_decoder_of_another_model_needs_no_connector(stagewise, tmp_path):
    both = named(nixl("kv_both"), nixl("kv_both"))
    lone = deployment(container("vllm serve other")) | {"metadata": {"name": "decode"}}
    both["items"].append(lone)
    assert stagewise("check", *save(tmp_path, m=both))[1]["findings"] == []


def test_a_no_break_space_in_the_command_is_named(stagewise, tmp_path):
    (file := tmp_path / "sky.yaml").write_text(SKY.replace("vllm ", "vllm\xa0"))
    assert "A no-break space joins vllm" in stagewise("check", file, text=True)[1]
