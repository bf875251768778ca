"""`stagewise check --model`. tests/any_release compares it with the engine."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from stagewise.check.models import census
from testbed.setup.cache import CHECKOUT

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "hidden_size": 8192,
}


def like(model_type, layers, base=LLAMA, **fields):
    return base | {"model_type": model_type, "num_hidden_layers": layers} | fields


MLA = like("deepseek_v3", 61, kv_lora_rank=512, qk_rope_head_dim=64)
HYBRID = like("nemotron_h", 6, hybrid_override_pattern="M*--M*")
KIMI_K3 = like(
    "kimi_linear",
    93,
    MLA,
    linear_attn_config={"kda_layers": [n for n in range(1, 93) if n % 4]},
)
GEMMA_4 = like(
    "gemma4_text",
    30,
    head_dim=256,
    layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5,
    attention_k_eq_v=True,
    num_global_key_value_heads=2,
    global_head_dim=512,
)
MIMO = like(
    "mimo_v2_flash",
    48,
    hybrid_layer_pattern=[0] * 9 + [1] * 39,
    num_key_value_heads=4,
    swa_num_key_value_heads=8,
    head_dim=192,
    swa_head_dim=192,
    v_head_dim=128,
    swa_v_head_dim=128,
)
NEMOTRON_SUPER = like(
    "nemotron-nas",
    80,
    num_key_value_heads=None,
    block_configs=[
        {"attention": {"no_op": not group, "n_heads_in_group": group}}
        for group in [8] * 49 + [None] * 31
    ],
)
DEEPSEEK_V4 = like(
    "deepseek_v4",
    3,
    head_dim=512,
    qk_rope_head_dim=64,
    index_head_dim=128,
    compress_ratios=[0, 4, 128],
)
MINIMAX_M3 = like(
    "minimax_m3_vl_text",
    2,
    sparse_attention_config={"sparse_attention_freq": [0, 1], "sparse_index_dim": 128},
)
LAYER = 2 * 8 * 128 * 2


@pytest.fixture
def check(stagewise, tmp_path):
    def check(config, prefill, decode, *args, **options):
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
        sides = ["--prefill", prefill, "--decode", decode]
        return stagewise("check", "--model", tmp_path, *sides, *args, **options)

    return check


def test_tp_sizes_that_do_not_divide_each_other(check):
    config = LLAMA | {"num_attention_heads": 24, "num_key_value_heads": 24}
    status, report = check(config | {"head_dim": 128}, "4x2", "6x1")
    assert (status, report["bytes_per_token"]) == (0, 80 * 3 * LAYER)


def test_the_drawing(check):
    status, output = check(LLAMA, "2x2", "1x3", text=True)
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0 and f"decode {'0' * 27}{'1' * 27}{'2' * 26}" in rows
    assert rows[-6:-1] == [
        f"0 0 0-26 {27 * LAYER:,}",
        f"1 0 27-39 {13 * LAYER:,}",
        f"1 1 40-53 {14 * LAYER:,}",
        f"2 1 54-79 {26 * LAYER:,}",
        "all 327,680",
    ]


@pytest.mark.parametrize(
    ("config", "decode", "args", "expected"),
    [
        ({"text_config": LLAMA}, "8x1", ["--kv-cache-dtype=fp8"], 40 * LAYER),
        (LLAMA, "16x1", [], 160 * LAYER),
        (MLA, "2x8", [], 2 * 61 * 576 * 2),
        (HYBRID, "1x3", [], 2 * LAYER),
        (LLAMA | {"attn_layer_indices": [9, 18, 27]}, "1x3", [], 3 * LAYER),
        ({"model_type": "gemma3_text", "num_hidden_layers": 34}, "1x1", [], 34 * LAYER),
        (LLAMA, "8x1x4", ["--kv-cache-dtype=fp8_e5m2"], 40 * LAYER),
        (KIMI_K3, "1x1", [], 27_648),
        (NEMOTRON_SUPER, "1x1", [], 200_704),
        (MIMO, "1x1", [], 222_720),
        (GEMMA_4, "1x1", [], 225_280),
        (like("deepseek_v32", 61, MLA, index_head_dim=128), "1x1", [], 78_324),
        (like("glm_moe_dsa", 78, MLA, index_head_dim=128), "1x1", [], 100_152),
        (DEEPSEEK_V4, "1x1", [], round(3 * 584 + (584 + 132) / 4 + 584 / 128)),
        (MINIMAX_M3, "1x1", [], 2 * LAYER + 256),
    ],
)
def test_bytes_per_token(check, config, decode, args, expected):
    assert check(config, "1x2", decode, *args)[1]["bytes_per_token"] == expected


def test_a_stage_without_kv_reads_nothing(check):
    reads = check(HYBRID, "1x1", "1x3")[1]["reads"]
    assert {read["decode_stage"]: read["layers"] for read in reads} == {
        0: [0, 1],
        2: [4, 5],
    }


@pytest.mark.parametrize(
    ("config", "prefill", "decode", "release", "says"),
    [
        (MLA | {"num_attention_heads": 6}, "2x1", "3x1", "0.35.0", "neither divides"),
        (LLAMA, "3x1", "3x1", "0.35.0", "cannot split 64"),
        (LLAMA, "1x2:40,41", "1x1", "0.35.0", "80 layers in all"),
        (LLAMA, "2x2", "1x3", "0.10.2", "must be a multiple"),
        (LLAMA, "4x1", "16x1", "0.10.2", "at most 8"),
        (
            LLAMA | {"model_type": "gpt_oss", "intermediate_size": 2880},
            "1x1",
            "1x7",
            "0.35.0",
            "divides 2880",
        ),
        (HYBRID, "1x1", "1x1", "0.10.2", "Mamba"),
        (DEEPSEEK_V4, "1x2", "1x1", "0.35.0", "only packed layouts"),
        (KIMI_K3, "2x1", "4x1", "0.35.0", "one TP size"),
        (GEMMA_4, "2x1", "4x1", "0.35.0", "one TP size"),
    ],
)
def test_unsupported_pairs(check, config, prefill, decode, release, says):
    status, report = check(config, prefill, decode, "--vllm", release)
    assert status == 1 and not report["supported"] and says in report["reason"]
    assert report["verdict"] == "unsupported"


@pytest.mark.parametrize(
    ("config", "args", "says"),
    [
        (like("whisper", 32), [], "model type 'whisper'"),
        ({"model_type": "clip"}, [], "model type 'clip'"),
        (like(None, 32), [], "no model_type"),
        (LLAMA | {"architectures": ["LlamaModel"]}, [], "'LlamaModel'"),
        ({"architectures": ["X"]}, [], "no model_type"),
        (LLAMA | {"architectures": ["InternVLChatModel"]}, [], "able to build"),
        (LLAMA | {"architectures": ["InternVLChatModel"]}, ["--vllm=0.35.0"], "build"),
        ({"architectures": ["OrionForCausalLM"], "model_type": "orion"}, [], "layers"),
        (LLAMA, ["--kv-cache-dtype=nvfp4"], "dtype nvfp4"),
        (GEMMA_4, ["--vllm=0.10.2"], "newer than that release"),
    ],
)
def test_what_is_not_understood_is_unknown(check, config, args, says):
    status, report = check(config, "1x2", "2x1", *args)
    assert (status, report["verdict"], report["supported"]) == (1, "unknown", False)
    assert says in report["reason"]


def test_a_repeated_layout(check, capsys):
    with pytest.raises(SystemExit, match="2"):
        check(LLAMA, "1x2", "2x1", "--prefill=3x1")
    assert "once each" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "layout", "args", "code"),
    [
        (LLAMA, "2", [], "bad-layout"),
        (LLAMA, "0x1", [], "bad-layout"),
        (LLAMA, "1x1", ["--vllm=0.20.0"], "unsupported-version"),
        (LLAMA, "1x1", ["--vllm=new"], "bad-version"),
        ([], "1x1", [], "bad-model"),
        (LLAMA | {"hidden_size": None}, "1x1", [], "bad-model"),
        (LLAMA | {"num_hidden_layers": None}, "1x1", [], "bad-model"),
        (MIMO | {"hybrid_layer_pattern": [0]}, "1x1", [], "bad-model"),
        (LLAMA | {"num_hidden_layers": "80"}, "1x1", [], "bad-model"),
        (LLAMA | {"num_hidden_layers": 10**9}, "1x1", [], "bad-model"),
    ],
)
def test_bad_input(check, config, layout, args, code):
    assert check(config, layout, "1x1", *args)[1]["error"]["code"] == code


@pytest.mark.parametrize(
    ("config", "version", "is_needed"),
    [(HYBRID, "0.35.0", True), (HYBRID, "0.36.0", False), (LLAMA, "0.35.0", False)],
)
def test_the_layout_that_mamba_state_needs(check, config, version, is_needed):
    setting, args = "VLLM_SSM_CONV_STATE_LAYOUT=DS", (config, "1x1", "1x2")
    assert check(*args, f"--vllm={version}")[1]["needs"] == [setting] * is_needed
    assert (setting in check(*args, f"--vllm={version}", text=True)[1]) == is_needed


@pytest.mark.parametrize(
    ("config", "prefill", "decode", "size"),
    [
        (LLAMA, "2x2", "1x4", None),
        (LLAMA, "4x1", "1x4", 128),
        (LLAMA, "8x1", "2x2", 128),
        (LLAMA, "2x2", "2x4", None),
        # Each rank has one whole head, or the whole latent.
        (LLAMA, "8x1", "16x1", None),
        (MLA, "2x2", "1x4", None),
    ],
)
def test_the_block_size_that_makes_pieces_large(check, config, prefill, decode, size):
    advice = check(config, prefill, decode)[1]["advice"]
    assert f"--block-size={size} " in advice if size else advice is None
    text = check(config, prefill, decode, text=True)[1]
    assert ("--block-size" in text) == bool(size)


def test_a_gated_model_names_the_cure(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": tmp_path,
            "PYTHONPATH": CHECKOUT / "tools",
        }
        args = "check", "--model=a/b", "--prefill=1x1", "--decode=1x1"
        command = [sys.executable, "-m", "stagewise", *args]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 1 and "set HF_TOKEN" in done.stderr


@pytest.mark.parametrize(("layers", "shared", "period"), [(35, 20, 5), (42, 18, 6)])
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_layers_that_share_kv_need_one_stage(check, layers, shared, period, stages):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    fields = {"num_kv_shared_layers": shared, "layer_types": kinds * (layers // period)}
    config = like("gemma4_text", layers, GEMMA_4, **fields)
    status, report = check(config, "1x1", f"1x{stages}")
    # The last stage also needs the two layers whose KV those reuse.
    assert status == (layers // stages < shared + 2)
    if status:
        cure = report["reason"].split()[-1].rstrip(".")
        assert cure.endswith(f",{shared + 2}") and check(config, "1x1", cure)[0] == 0


@pytest.mark.parametrize(
    ("name", "decode", "verdict"),
    [
        ("Idefics3", "1x2", "unsupported"),
        ("SmolVLM", "1x2", "unsupported"),
        ("SmolVLM", "2x1", "supported"),
        ("Llava", "1x2", "supported"),
        ("HomeMade", "1x1", "unknown"),
    ],
)
def test_a_model_around_llama(check, name, decode, verdict):
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "text_config": LLAMA,
    }
    assert check(config, "1x1", decode)[1]["verdict"] == verdict


def of(architecture, config):
    return config | {"architectures": [architecture]}


QWEN3_VL = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "text_config": like("qwen3_vl_text", 36),
    "vision_config": {"deepstack_visual_indexes": [8, 16, 24]},
}
DEEPSEEK_V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "text_config": like(
        "deepseek_v41",
        40,
        num_key_value_heads=1,
        compress_ratios=[0, 0] + [2] * 18 + [1] * 20,
        kv_source_layer_ids=[2, 8, 14, 20],
    ),
}
STEP_5 = of("Step5ForCausalLM", like("step5", 48))
STARCODER = {"model_type": "gpt_bigcode", "n_layer": 40, "n_embd": 6144, "n_head": 48}


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3VLForConditionalGeneration", "Ministral3ForCausalLM"),
        *("GraniteMoeHybridForCausalLM", "FalconH1ForCausalLM", "Lfm2ForCausalLM"),
        *("Step3p5ForCausalLM", "HunYuanMoEV1ForCausalLM"),
    ],
)
def test_the_census_makes_a_model_known(check, name):
    config = of(name, like(census.rows()[name].model_type, 8))
    status, report = check(config, "1x2", "2x3")
    assert status == 0 and report["bytes_per_token"] == 8 * 8 * 256 * 2
    assert check(config, "1x2", "2x3", "--vllm=0.35.0")[1]["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("config", "decode", "says"),
    [
        (QWEN3_VL, "1x2:2,34", "Layers 0 to 2 receive an image's features"),
        (DEEPSEEK_V41, "1x3", "Layers 8 to 13 share KV"),
    ],
)
def test_other_layers_that_need_one_stage(check, config, decode, says):
    status, report = check(config, "1x1", decode)
    assert status == 1 and says in report["reason"]
    assert check(config, "1x1", report["reason"].split()[-1].rstrip("."))[0] == 0


def test_a_model_whose_sizes_are_not_known(check):
    status, report = check(STEP_5, "2x2", "2x3")
    assert status == 0 and report["bytes_per_token"] is None
    assert check(STEP_5, "2x2", "2x3", "--gpu-memory=80")[1]["verdict"] == "unknown"
    assert "Use one on both sides" in check(STEP_5, "1x2", "2x3")[1]["reason"]
    wide = STEP_5 | {"num_attention_heads": 48}
    assert "KV heads" in check(wide, "3x1", "3x1")[1]["reason"]


def test_other_names_for_the_heads(check):
    config = STARCODER | {"multi_query": True}
    assert check(config, "1x1", "1x2")[1]["bytes_per_token"] == 40 * 256 * 2
    assert "(n_head)" in check(config, "1x1", "32x1")[1]["reason"]
