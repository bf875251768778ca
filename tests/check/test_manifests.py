"""`stagewise check FILE`: what it finds, and what it leaves alone."""

import json
import re
import textwrap
from pathlib import Path

import pytest
import yaml

from testbed.setup.cache import CHECKOUT

MANIFESTS = Path(__file__).with_name("manifests")
OURS, STOCK = "vllm-stagewise:v0.36.0", "vllm/vllm-openai:v0.35.0"
OLD, SEALED = "vllm-stagewise:v0.10.2", "vllm-stagewise:v0.35.0"
HOST, PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"


def nixl(role, name="NixlConnector", **more):
    config = {"kv_connector": name, "kv_role": role, **more}
    return f"--kv-transfer-config '{json.dumps(config)}'"


def container(script, gpus=8, image=OURS, env=None, **fields):
    return {
        "image": image,
        "command": ["sh", "-c", script],
        "env": [{"name": k, "value": v} for k, v in (env or {}).items()],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
        **fields,
    }


def pod(*containers, **fields):
    return {"spec": {"hostIPC": True, "containers": list(containers), **fields}}


def deployment(*containers, kind="Deployment", replicas=1, **fields):
    template = pod(*containers, **fields)
    return {"kind": kind, "spec": {"replicas": replicas, "template": template}}


def serve(flags, **options):
    return deployment(container(f"vllm serve m {flags}", **options))


def group(leader, worker, size=2):
    templates = {"leaderTemplate": pod(leader), "workerTemplate": pod(worker)}
    spec = {"leaderWorkerTemplate": {"size": size, **templates}}
    return {"kind": "LeaderWorkerSet", "spec": spec}


def ray(flags, worker=None, replicas=1, before="", spec=None, **options):
    script = f"{before}vllm serve m --distributed-executor-backend ray {flags}"
    worker = worker or container("ray start", image=options.get("image", OURS))
    workers = {"replicas": replicas, "maxReplicas": 3, "template": pod(worker)}
    head = {"template": pod(container(script, **options))}
    cluster = {"headGroupSpec": head, "workerGroupSpecs": [workers], **(spec or {})}
    return {"kind": "RayCluster", "spec": cluster}


def shm(size):
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": size}}]
    engine = container("vllm serve m -tp 2", volumeMounts=mounts)
    return deployment(engine, hostIPC=False, volumes=volumes)


def pair(second_port, flags="", image=OURS):
    script = f"vllm serve m {flags} {nixl('kv_both')} --port"
    return deployment(
        container(f"{script} 1", image=image, env={PORT: "5559"}),
        container(f"{script} 2", image=image, env={PORT: second_port}),
    )


def legs(prefill, decode, image=OURS, name="NixlConnector"):
    """A prefill and a decode engine with these flags. `name` is the decoder's."""
    flags = f"{prefill} {nixl('kv_producer')}", f"{decode} {nixl('kv_consumer', name)}"
    items = [serve(each, image=image, env={HOST: "a"}) for each in flags]
    return {"kind": "List", "items": items}


def sides(prefill, decode, **more):
    """Each side is a model and an image. `more` is for the decoder's connector."""
    flags = nixl("kv_producer"), nixl("kv_consumer", **more)
    items = [
        deployment(container(f"vllm serve {model} {own}", image=image, env={HOST: "a"}))
        for (model, image), own in zip((prefill, decode), flags)
    ]
    return {"kind": "List", "items": items}


def named(*flags):
    """Two engines with these flags, whose names alone say what they are."""
    items = [
        serve(own, env={HOST: "a"}) | {"metadata": {"name": f"m-{name}"}}
        for name, own in zip(("prefill", "decode"), flags)
    ]
    return {"kind": "List", "items": items}


LMCACHE = nixl("kv_both", "LMCacheConnectorV1")


def from_a_bucket(image=OURS, **more):
    command = f"vllm serve s3://b/m {nixl('kv_consumer', **more)}"
    return deployment(container(command, image=image))


NEW_STOCK, UNPROVEN = "vllm/vllm-openai:v0.36.0", {"check_input": False}
ON_THE_HOST = deployment(
    container(f"vllm serve m {nixl('kv_both')}", env={HOST: "10.0.0.1"}),
    hostNetwork=True,
)
NNODES = "vllm serve m -tp 8 -pp $(LWS_GROUP_SIZE) --nnodes"
# An upper-case code is an error, and a lower-case one a warning.
CASES = {
    "fine": (serve("-tp 2 --pipeline_parallel_size=4 -O3 -cc.mode=0"), ""),
    "gpus": (serve("-tp 4 -pp 3"), "TOO-FEW-GPUS"),
    "gpus-dp": (serve("-tp 4 -dp 4"), "TOO-FEW-GPUS"),
    "gpus-dp-elsewhere": (serve("-tp 4 -dp 4 -dpl 2"), ""),
    "gpus-none": (serve("-tp 2", gpus=0), "too-few-gpus"),
    "gpus-replicas-do-not-add": (
        deployment(container("vllm serve m -tp 16"), kind="StatefulSet", replicas=2),
        "TOO-FEW-GPUS",
    ),
    "gpus-own-ray": (
        deployment(container("ray start; vllm serve m -tp 16"), replicas=2),
        "",
    ),
    "gpus-ray": (ray("-tp 8 -pp 2"), ""),
    "gpus-ray-with-mp-ranks": (ray("-tp 8 -pp 2 -dpb mp"), ""),
    "gpus-ray-short": (ray("-tp 8 -pp 3"), "TOO-FEW-GPUS"),
    "gpus-ray-scales": (ray("-tp 8 -pp 4", spec={"enableInTreeAutoscaling": True}), ""),
    "gpus-nnodes": (group(*[container(f"{NNODES} 2")] * 2), ""),
    "gpus-nnodes-short": (
        group(container(f"{NNODES} 3"), container("x")),
        "TOO-FEW-GPUS",
    ),
    "gpus-no-backend": (
        group(container("vllm serve m -tp 16"), container("ray start")),
        "TOO-FEW-GPUS",
    ),
    "variable": (serve("-tp $TP", env={"TP": "16"}), "TOO-FEW-GPUS"),
    "kubernetes-variable": (serve("-tp $(TP)", env={"TP": "16"}), "TOO-FEW-GPUS"),
    "default": (serve('-tp "${TP:-16}"'), "TOO-FEW-GPUS"),
    "unknown-variable": (serve("-tp $(nproc) -pp $PP $MORE"), "unknown-size"),
    "flags-in-a-variable": (
        deployment(container('F="-tp 2 --pp 2"; exec /usr/bin/vllm serve m $F > log')),
        "MISREAD-FLAG",
    ),
    "branch": (
        deployment(container("N=2; if big; then N=16; fi; vllm serve m -tp $N")),
        "unknown-size",
    ),
    **{
        name: (deployment(container(script, **fields)), expected)
        for name, script, fields, expected in [
            (
                "array",
                'A=(-tp 16); A+=(--pp 2); vllm serve m "${A[@]}"',
                {},
                "MISREAD-FLAG TOO-FEW-GPUS",
            ),
            ("array-command", 'A=(vllm serve m -tp 16); "${A[@]}"', {}, "TOO-FEW-GPUS"),
            (
                "joined",
                'A=--headless; B="$A $A"; B+=" -tp 16"; vllm serve m $B',
                {},
                "TOO-FEW-GPUS",
            ),
            (
                "tested",
                "N=2; [ -f big ] && N=16; vllm serve m -tp $N",
                {},
                "unknown-size",
            ),
            ("either", "if big; then vllm serve m -tp 16; fi", {}, "too-few-gpus"),
            ("sourced", ". /env; vllm serve m -tp ${N:-16}", {}, "unknown-size"),
            (
                "env-from",
                "vllm serve m -tp ${N:-16}",
                {"envFrom": [{}]},
                "unknown-size",
            ),
            ("unset", "unset N; vllm serve m -tp ${N:-2}", {"env": {"N": "16"}}, ""),
            (
                "export-all",
                f"set -ea; {HOST}=a; vllm serve m {nixl('kv_producer')}",
                {},
                "",
            ),
            (
                "function",
                f"f() {{ vllm serve m {nixl('kv_producer')}; }}; export {HOST}=a; f",
                {},
                "",
            ),
            (
                "filled-in",
                """vllm serve m --kv-transfer-config '{"a": $(R)}'""",
                {},
                "",
            ),
            ("here-document", "bash <<E\nvllm serve m -tp 16\nE", {}, "TOO-FEW-GPUS"),
            (
                "written-script",
                "N=16; cat <<E > /s.sh\nvllm serve m -tp $N\nE\n/s.sh",
                {},
                "TOO-FEW-GPUS",
            ),
            (
                "written-as-it-is",
                "N=16; cat > s.sh <<'E'\nvllm serve m -tp $N\nE\nsh ./s.sh",
                {},
                "unknown-size",
            ),
            (
                "written-config",
                "tee /c <<E\ntensor-parallel-size: 16\nE\nvllm serve m --config /c",
                {},
                "TOO-FEW-GPUS",
            ),
            ("piped", "router; echo vllm serve m | sh", {}, "no-engine unread-object"),
            ("in-the-image", "router; /start.sh", {}, "no-engine unread-object"),
            ("no-break-space", "vllm serve m\xa0--port 1", {}, "SPLIT-COMMAND"),
            (
                "tag-with-a-prefix",
                "vllm serve m --swap-space 1",
                {"image": "team/vllm:gpu-v0.10.2-r1"},
                "",
            ),
            (
                "gaudi",
                "vllm serve m -tp 8",
                {"resources": {"limits": {"habana.ai/gaudi": 8}}},
                "",
            ),
            (
                "dynamo",
                f"python -m dynamo.vllm --model m --endpoint e {nixl('kv_producer')}",
                {},
                "",
            ),
            (
                "lmcache",
                "vllm serve m -n 1",
                {"image": "lmcache/vllm-openai:v0.3.9"},
                "",
            ),
        ]
    },
    "installs-from-a-file": (
        ray("", before="pip install -r r; ", replicas=0, image=STOCK),
        "",
    ),
    "gpus-ray-dp": (
        group(container("vllm serve m -dp 2 -dpb ray", gpus=0), container("x")),
        "",
    ),
    "nested-shell": (
        deployment(container("nohup bash -ec 'vllm serve m --swap-space 0' &")),
        "REJECTED-FLAG",
    ),
    "entry-point": (
        deployment({"image": STOCK, "args": ["m", "--swap_space=4"]}),
        "REJECTED-FLAG",
    ),
    "other-program": (
        deployment({"image": "vllm/router", "args": ["--x"]}),
        "no-engine",
    ),
    "swap-space-on-0.10": (serve("--swap-space 0", image=OLD), ""),
    "unknown-release": (serve("--swap-space 0", image="vllm:latest"), "rejected-flag"),
    "pp": (serve("--pp 2"), "MISREAD-FLAG"),
    "pp-on-0.10": (serve("--pp 2", image=OLD), "REJECTED-FLAG"),
    "abbreviation": (serve("--tensor-parallel 16"), "TOO-FEW-GPUS"),
    "no-backslash": (serve("\n  -tp 2\n  --port 1"), "SPLIT-COMMAND SPLIT-COMMAND"),
    "folded-backslash": (serve("\\ --port 1"), "SPLIT-COMMAND"),
    "json-unquoted": (serve('--kv-transfer-config {"kv_role":"kv_both"}'), "BAD-JSON"),
    "json-escaped": (
        serve(r'--kv-transfer-config "{\"kv_connector\": \"AIBrix\"}"', image=STOCK),
        "NO-CONNECTOR",
    ),
    "partition": (serve("-pp 2", env={"VLLM_PP_LAYER_PARTITION": "10, 22"}), ""),
    "partition-short": (
        serve("-pp 3", env={"VLLM_PP_LAYER_PARTITION": "1,2"}),
        "PARTITION",
    ),
    "partition-exported": (
        deployment(container("export VLLM_PP_LAYER_PARTITION=1-2; vllm serve m -pp 2")),
        "PARTITION",
    ),
    "partition-not-exported": (
        deployment(container("VLLM_PP_LAYER_PARTITION=1,2,3; vllm serve m -pp 2")),
        "",
    ),
    "localhost": (serve(nixl("kv_producer")), "LOCALHOST-SIDE-CHANNEL"),
    "localhost-both": (serve(nixl("kv_both")), "localhost-side-channel"),
    "localhost-consumer": (serve(nixl("kv_consumer")), ""),
    "localhost-push": (
        serve(nixl("kv_consumer", "NixlPushConnector"), env={HOST: "127.0.0.1"}),
        "LOCALHOST-SIDE-CHANNEL",
    ),
    "localhost-maybe": (
        serve(nixl("kv_producer"), envFrom=[{"configMapRef": {"name": "x"}}]),
        "localhost-side-channel",
    ),
    "host-in-the-script": (
        deployment(
            container(f"{HOST}=$(hostname -i) vllm serve m {nixl('kv_producer')}")
        ),
        "",
    ),
    "ports": (pair("5560", "-tp 8"), ""),
    "ports-equal": (pair("5559"), "PORT-CLASH"),
    "ports-dp": (pair("5560", "-dp 2"), "PORT-CLASH"),
    "ports-on-0.10": (pair("5560", "-tp 2", OLD), "PORT-CLASH"),
    "ports-report-a": (pair("5569", "-tp 2 -pp 2", OLD), ""),
    "ports-http": (serve(f"{nixl('kv_consumer')} --port 5600"), "PORT-CLASH"),
    "ports-host-network": ({"kind": "List", "items": [ON_THE_HOST] * 2}, "port-clash"),
    "stock-stages": (
        serve(f"-pp 2 {nixl('kv_consumer')}", image=STOCK),
        "NEEDS-PATCHES",
    ),
    "stock-patched-here": (
        deployment(
            container(
                f"python tools/apply.py; vllm serve m -pp 2 {nixl('kv_consumer')}",
                image=STOCK,
            )
        ),
        "",
    ),
    "no-store-on-0.10": (serve(nixl("kv_both", "AIBrixX"), image=OLD), "NO-CONNECTOR"),
    "no-nixl": (
        serve(nixl("kv_consumer"), image="vllm/vllm-openai:v0.10.2"),
        "NO-NIXL",
    ),
    "no-ray": (ray("", image=STOCK), "NO-RAY NO-RAY"),
    "images": (ray("", container("x", image=OLD)), "DIFFERENT-IMAGES"),
    "images-maybe": (ray("", container("x", image="mine:1")), "different-images"),
    "packages": (
        ray("", before="pip3 install -i url -U pandas; "),
        "different-packages",
    ),
    "packages-extra": (
        ray("", before="pip install vllm[audio]; "),
        "different-packages",
    ),
    "packages-pinned": (
        ray("", container("uv pip install ray==2"), before="pip install ray==3; "),
        "DIFFERENT-PACKAGES",
    ),
    "variables-are-passed-on": (ray("", env={"AIBRIX_X": "1"}), ""),
    "lower-case-kind": (
        deployment(container("vllm serve m"), kind="deployment"),
        "WRONG-KIND",
    ),
    "no-template": (
        {"kind": "Thing", "spec": {"router": {"image": OURS}}},
        "no-engine unread-object",
    ),
    "misspelt-connector": (
        serve(nixl("kv_consumer", "NIXLConnector")),
        "UNKNOWN-CONNECTOR",
    ),
    "push-on-0.10": (
        serve(nixl("kv_consumer", "NixlPushConnector"), image=OLD, env={HOST: "a"}),
        "UNKNOWN-CONNECTOR",
    ),
    "dcp-with-stages": (serve(f"-tp 2 -dcp 2 -pp 2 {nixl('kv_consumer')}"), ""),
    "dcp-with-stages-on-0.35": (
        serve(f"-tp 2 -dcp 2 -pp 2 {nixl('kv_consumer')}", image=SEALED),
        "REFUSED-WITH-STAGES",
    ),
    **{
        f"one-engine-id-{name}": (
            deployment(
                container(
                    f"vllm serve m {nixl('kv_producer', engine_id='p')}",
                    image=image,
                    env={HOST: "a"},
                ),
                replicas=2,
            ),
            expected,
        )
        for name, image, expected in [
            ("new", OURS, ""),
            ("old", SEALED, "SHARED-ENGINE-ID"),
        ]
    },
    "pair": (legs("-tp 2 --block-size 64", "-tp 3 --block-size 16"), ""),
    **{
        f"pair-blocks-{flag}": (
            legs(f"--block-size 64 {flag}", f"--block-size 16 {flag}"),
            expected,
        )
        for flag, expected in [
            ("--attention-backend=flashinfer", ""),
            ("--attention-backend=ROCM_ATTN", "pair-layout"),
            ("--kv-cache-dtype=fp8", ""),
            ("--kv-cache-dtype=nvfp4", "pair-layout"),
        ]
    },
    "pair-tp": (legs("-tp 2", "-tp 3", SEALED), "PAIR-LAYOUT"),
    "pair-blocks": (legs("--block-size 64", "--block-size 16", SEALED), "PAIR-LAYOUT"),
    "pair-larger-blocks": (legs("--block-size 16", "--block-size 64", SEALED), ""),
    "pair-tp-on-0.10": (legs("-tp 4", "-tp 2", OLD), "PAIR-LAYOUT"),
    "pair-kv-dtype": (legs("--kv-cache-dtype fp8", ""), "PAIR-MISMATCH"),
    "pair-paths": (sides(("a", OURS), ("b", OURS)), "pair-mismatch"),
    "pair-paths-on-stock": (sides(("a", STOCK), ("b", STOCK)), "PAIR-MISMATCH"),
    "stock-producer": (sides(("m", NEW_STOCK), ("m", OURS)), "no-proof"),
    "stock-producer-on-0.35": (sides(("m", STOCK), ("m", SEALED)), "no-proof"),
    "stock-decoder": (sides(("m", OURS), ("m", NEW_STOCK)), ""),
    "stock-producer-allowed": (
        sides(("m", NEW_STOCK), ("m", OURS), kv_connector_extra_config=UNPROVEN),
        "",
    ),
    "object-store-on-0.10": (from_a_bucket(OLD, weights_id="a"), "UNNAMED-WEIGHTS"),
    "named-on-0.10": (
        from_a_bucket(OLD, kv_connector_extra_config={"weights_id": "a"}),
        "",
    ),
    "object-store": (from_a_bucket(), "UNNAMED-WEIGHTS"),
    "object-store-named": (from_a_bucket(weights_id="v1"), ""),
    "pair-dtype-maybe": (legs("--dtype bfloat16", ""), "pair-mismatch"),
    "pair-unseen-flags": (legs("--kv-cache-dtype fp8", "$MORE"), "unknown-size"),
    "draft-on-decode": (legs("", "-sc.method mtp"), "PAIR-MISMATCH"),
    "draft-by-path": (legs("", """-sc '{"model": "d"}'"""), "PAIR-MISMATCH"),
    "draft-on-both": (legs(*["--spec-method eagle3"] * 2), ""),
    "draft-on-prefill": (legs("-sc.method mtp", ""), ""),
    "draft-without-layers": (legs("", "-sc.method ngram"), ""),
    "decoder-without-nixl": (named(nixl("kv_both"), ""), "PAIR-MISMATCH"),
    "prefill-without-nixl": (named(LMCACHE, nixl("kv_consumer")), "PAIR-MISMATCH"),
    "names-without-connectors": (named("", ""), ""),
    "decoder-with-unseen-flags": (named(nixl("kv_both"), "$MORE"), "unknown-size"),
    "stages-on-another-image": (legs("", "-pp 2", "a/llm:3"), "needs-patches"),
    "stages-on-an-unknown-image": (legs("", "-pp 2", "$(IMAGE)"), ""),
    **{
        f"dynamo-{name}": (
            deployment(container(f"python -m dynamo.vllm {nixl('kv_both', name)}")),
            expected,
        )
        for name, expected in [
            ("NixlPushConnector", "DYNAMO-CONNECTOR"),
            ("NixlPullConnector", "DYNAMO-CONNECTOR"),
            ("NixlConnector", ""),
        ]
    },
    **{
        f"behind-aibrix-{host}": (
            serve(nixl("kv_producer"), env={HOST: host})
            | {"metadata": {"labels": {"model.aibrix.ai/name": "m"}}},
            expected,
        )
        for host, expected in [("0.0.0.0", ""), ("::1", "LOCALHOST-SIDE-CHANNEL")]
    },
    **{
        f"annotation-{name}": (
            serve("") | {"metadata": {"annotations": {name: '["vllm", "serve"]'}}},
            expected,
        )
        for name, expected in [("patch", "unread-object"), ("last-applied", "")]
    },
    "copied-script": (
        deployment(
            container("cat >/a/s <<E\nvllm serve m -tp 16\nE\nmv -f /a/s /b/; /b/s")
        ),
        "TOO-FEW-GPUS",
    ),
    "pair-mode": (legs("", "", name="NixlPushConnector"), "PAIR-MISMATCH"),
    "pair-two-names-of-pull": (legs("", "", name="NixlPullConnector"), ""),
    "offloading": (serve("--kv-offloading-size 4"), ""),
    "offloading-with-nixl": (
        serve(f"--kv-offloading-size 4 {nixl('kv_consumer')}"),
        "REPLACED-CONNECTOR",
    ),
    **{
        f"transport-{tls}-{name}": (
            serve(nixl("kv_both", name), env={HOST: "a", "UCX_TLS": tls}),
            "pull-over-tcp" * (is_tcp and name == "NixlConnector"),
        )
        for name in ("NixlConnector", "NixlPushConnector")
        for tls, is_tcp in [
            ("cuda_copy, TCP", True),
            ("^ib", True),
            ("rc_x,tcp", False),
            ("^cuda_ipc", False),
        ]
    },
    "shm": (shm("1Gi"), ""),
    "shm-small": (shm("128Mi"), "SHARED-MEMORY"),
}


@pytest.mark.parametrize(("document", "expected"), CASES.values(), ids=CASES)
def test_findings(stagewise, tmp_path, document, expected):
    (file := tmp_path / "m.yaml").write_text(
        yaml.safe_dump(json.loads(json.dumps(document)))
    )
    status, report = stagewise("check", file)
    codes = [
        f["code"].upper() if f["severity"] == "error" else f["code"]
        for f in report["findings"]
    ]
    assert sorted(codes) == expected.split()
    assert status == (expected != expected.lower())
    assert stagewise("check", file, "--strict")[0] == bool(expected)
    assert report["engines"] or "router" in str(document)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["report-d.yaml", "report-e.yaml"])
def test_every_fault_of_a_report_is_named_on_its_line(
    stagewise, tmp_path, name, encoding
):
    text = (MANIFESTS / name).read_text()
    newline = "\n" if encoding == "utf-8" else "\r\n"
    (file := tmp_path / name).write_text(text, encoding, newline=newline)
    expected = {
        (number, code)
        for number, line in enumerate(text.splitlines(), 1)
        for code in line.partition(" # ")[2].split()
    }
    status, report = stagewise("check", file)
    assert {(f["line"], f["code"]) for f in report["findings"]} == expected
    assert status == 1 and not report["ok"]
    output = stagewise("check", file, text=True)[1]
    for each in report["findings"]:
        assert f"{file}:{each['line']}: {each['severity']}: {each['cause']}" in output
        assert each["cure"] in output


def test_the_release_can_be_given(stagewise):
    report = stagewise("check", MANIFESTS / "report-e.yaml", "--vllm", "v0.10.2")[1]
    severities = {each["code"]: each["severity"] for each in report["findings"]}
    assert (
        "rejected-flag" not in severities and severities["shared-memory"] == "warning"
    )


def test_a_partition_against_the_model(stagewise, tmp_path):
    config = {"num_hidden_layers": 32, "num_attention_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    manifest = serve("-pp 2", env={"VLLM_PP_LAYER_PARTITION": "10,20"})
    (file := tmp_path / "m.json").write_text(json.dumps(manifest))
    assert (
        "the model has 32"
        in stagewise("check", file, "--model", tmp_path, text=True)[1]
    )


def test_a_mamba_model_on_0_35(stagewise, tmp_path):
    config = {"hybrid_override_pattern": "M*", "num_attention_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (file := tmp_path / "m.json").write_text(json.dumps(legs("", "", SEALED)))
    findings = stagewise("check", file, "--model", tmp_path)[1]["findings"]
    assert {(f["code"], f["severity"]) for f in findings} == {("state-layout", "error")}


def test_many_engines_on_the_hosts_network_get_a_warning_each(stagewise, tmp_path):
    document = {"kind": "List", "items": [ON_THE_HOST] * 100}
    (file := tmp_path / "m.json").write_text(json.dumps(document, indent=1))
    assert len(stagewise("check", file)[1]["findings"]) == 99


def test_our_own_manifests(stagewise):
    files = CHECKOUT / "deploy/compose.yaml", *CHECKOUT.glob("deploy/kubernetes/*")
    status, report = stagewise("check", *files)
    assert (status, report["findings"]) == (0, [])
    layouts = sorted((engine["tp"], engine["pp"]) for engine in report["engines"])
    assert layouts == [(2, 2)] * 4 + [(2, 8), (4, 1)] + [(8, 2)] * 4


def test_our_ray_pods_leave_no_probe_to_kuberay():
    """Those that it would add run wget, which the image lacks."""
    text = (CHECKOUT / "deploy/kubernetes/store-two-nodes.yaml").read_text()
    cluster = next(yaml.safe_load_all(text))["spec"]["template"]["spec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (ray,) = group["template"]["spec"]["containers"]
        assert "httpGet" in ray["livenessProbe"] and "httpGet" in ray["readinessProbe"]


def test_anchors_and_merge_keys(stagewise, tmp_path):
    (file := tmp_path / "m.yaml").write_text(
        textwrap.dedent("""\
            kind: Pod
            base: &base
              image: vllm/vllm-openai:v0.36.0
              args: [m, --swap-space=1]
            spec:
              containers: [{<<: *base}, {<<: [*base], args: [m]}]
            """)
    )
    report = stagewise("check", file)[1]
    assert len(report["engines"]) == 2
    assert [(f["line"], f["code"]) for f in report["findings"]] == [
        (4, "rejected-flag")
    ]


def test_every_code_is_documented():
    source = "".join(
        f.read_text() for f in CHECKOUT.glob("tools/stagewise/check/rules/*.py")
    )
    tested = " ".join(codes for _, codes in CASES.values()).lower().split()
    # It needs --model, and has a test of its own.
    tested.append("state-layout")
    for file in MANIFESTS.iterdir():
        tested += " ".join(re.findall(r" # (.*)", file.read_text())).split()
    documented = re.findall(
        r"(?m)^\| `([a-z0-9-]+)` \|", (CHECKOUT / "docs/check.md").read_text()
    )
    assert sorted(documented) == sorted(set(tested))
    assert all(f'"{code}"' in source for code in documented)
