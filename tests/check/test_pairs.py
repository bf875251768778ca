"""`stagewise check --model`. tests/any_release compares it with the engine."""

import json

import pytest

LLAMA = {
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "hidden_size": 8192,
}
MLA = LLAMA | {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
HYBRID = LLAMA | {"num_hidden_layers": 6, "hybrid_override_pattern": "M*--M*"}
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
    assert rows[-5:] == [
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
    ],
)
def test_unsupported_pairs(check, config, prefill, decode, release, says):
    status, report = check(config, prefill, decode, "--vllm", release)
    assert status == 1 and not report["supported"] and says in report["reason"]


@pytest.mark.parametrize(
    ("config", "layout", "args", "code"),
    [
        (LLAMA, "2", [], "bad-layout"),
        (LLAMA, "0x1", [], "bad-layout"),
        (LLAMA, "1x1", ["--vllm=0.20.0"], "unsupported-version"),
        (LLAMA, "1x1", ["--vllm=new"], "bad-version"),
        ([], "1x1", [], "bad-model"),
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
