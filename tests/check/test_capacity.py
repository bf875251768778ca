"""`stagewise check --model --gpu-memory`, on checkpoints that have only headers."""

import json

import pytest

from tests.check.test_pairs import LLAMA, like

GIB, MIB = 1 << 30, 1 << 20
# As the command says that it assumes, of 80 GiB.
ROOM = 72 * GIB - 3 * GIB
# For each layer and token: keys and values of eight heads.
LAYER_KV = 2 * 8 * 128 * 2
QWEN = like(
    "qwen3_5_moe_text",
    60,
    num_attention_heads=32,
    num_key_value_heads=2,
    head_dim=256,
    full_attention_interval=4,
)


def checkpoint(folder, config, layer_mib, **more):
    """`more` are further tensors, in MiB, with `__` for each dot."""
    layers = range(config["num_hidden_layers"])
    sizes = {f"model.layers.{i}.mlp.experts.7.weight": layer_mib for i in layers}
    sizes |= {name.replace("__", "."): size for name, size in more.items()}
    header = {name: {"data_offsets": [9, 9 + mib * MIB]} for name, mib in sizes.items()}
    text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
    (folder / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def check(stagewise):
    def check(folder, prefill, decode, *args, **how):
        sides = f"--prefill={prefill}", f"--decode={decode}", "--gpu-memory=80"
        return stagewise("check", "--model", folder, *sides, *args, **how)

    return check


@pytest.fixture
def llama(tmp_path):
    ends = {"model__embed_tokens__weight": 2004, "lm_head__weight": 2004}
    return checkpoint(tmp_path, LLAMA, 1632, **ends)


def test_what_llama_holds(check, llama):
    status, report = check(llama, "2x1", "1x4", "--link=100")
    assert status == 0
    for side, weights, kv in [
        ("prefill", (80 * 1632 + 2 * 2004) * MIB // 2, 80 * LAYER_KV // 2),
        ("decode", (20 * 1632 + 2004) * MIB, 20 * LAYER_KV),
    ]:
        held = report["capacity"][side]
        assert (held["weight_bytes"], held["tokens"]) == (
            weights,
            (ROOM - weights) // kv,
        )
    assert report["seconds_per_10000_tokens"] == pytest.approx(0.262, abs=1e-3)


def test_weights_that_do_not_fit(check, llama):
    status, report = check(llama, "4x1", "1x1")
    assert (status, report["verdict"]) == (1, "unsupported")
    assert "The decode layout leaves no room" in report["reason"]


@pytest.mark.parametrize("layout", ["8x1", "4x2", "4x3", "2x4", "2x6", "1x8"])
def test_llama_gets_no_hint(check, llama, layout):
    assert "PARTITION" not in check(llama, layout, layout, text=True)[1]


def test_a_hybrid_with_mtp_gets_one(check, tmp_path):
    more = {"mtp__layers__0__mlp__weight": 6400, "model__visual__blocks__0__w": 900}
    folder = checkpoint(tmp_path, QWEN, 6400, **more)
    held = check(folder, "8x4", "8x4", "--mtp")[1]["capacity"]["decode"]
    assert held["better_partition"] == [16, 16, 16, 12]
    assert held["better_tokens"] / held["tokens"] == pytest.approx(1.25, abs=0.01)
    followed = check(folder, "8x4", "8x4:16,16,16,12", "--mtp")[1]["capacity"]["decode"]
    assert (followed["tokens"], followed["better_partition"]) == (
        held["better_tokens"],
        None,
    )
    assert "PARTITION" not in check(folder, "8x4", "8x4", text=True)[1]


def test_a_tied_embedding_is_on_both_ends_but_once_on_one_stage(check, tmp_path):
    folder = checkpoint(tmp_path, like("llama", 2), 1, model__embed_tokens__weight=100)
    capacity = check(folder, "1x1", "1x2")[1]["capacity"]
    assert [held["weight_bytes"] // MIB for held in capacity.values()] == [102, 101]


def test_only_the_files_in_the_index_count(check, llama):
    before = check(llama, "4x1", "4x1")[1]
    (llama / "copy.safetensors").write_bytes((llama / "a.safetensors").read_bytes())
    index = json.dumps({"weight_map": {"a": "a.safetensors"}})
    (llama / "model.safetensors.index.json").write_text(index, "utf-8-sig")
    assert check(llama, "4x1", "4x1")[1] == before


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (None, "has no safetensors file"),
        (b"version 1 of a Git LFS pointer", "has no safetensors header"),
        (b"\2" + bytes(7) + b"{}", "no tensor of layer 0"),
    ],
)
def test_weights_that_cannot_be_read(check, llama, content, says):
    (file := llama / "a.safetensors").unlink()
    if content:
        file.write_bytes(content)
    assert says in check(llama, "4x1", "4x1")[1]["error"]["message"]


def test_mtp_that_the_checkpoint_lacks(check, llama):
    assert "no MTP" in check(llama, "4x1", "4x1", "--mtp")[1]["error"]["message"]
