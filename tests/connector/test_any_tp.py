"""Any two TP sizes pair, and what ranks replicate is sent once to each."""

import pytest

from testbed.sim.model import BLOCK_SIZE, Model
from testbed.sim.pair import new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])


@modes
@pytest.mark.parametrize(
    ("prefill", "decode", "heads"),
    [("2x1", "3x1", 6), ("4x2", "6x1", 24), ("8x1", "3x2", 24), ("6x1", "4x1", 2)],
)
def test_heads(pair, prefill, decode, heads, mode):
    model = Model("FFF", kv_heads=heads)
    engines = pair(prefill, decode, model=model, mode=mode, ids=True)
    engines.assert_serves(prompt := new_prompt(128))
    engines.assert_serves_from_cache(prompt)


@modes
@pytest.mark.parametrize(
    ("prefill", "decode", "pattern"), [("4x2", "6x1", "MFMF"), ("8x1", "3x2", "GFGF")]
)
def test_recurrent_state(pair, prefill, decode, pattern, mode):
    model = Model(pattern, kv_heads=24, state_heads=24)
    pair(prefill, decode, model=model, mode=mode).assert_serves(new_prompt(100))


@modes
@pytest.mark.parametrize(
    ("prefill", "decode", "model", "heads_received"),
    [
        pytest.param("8x1", "1x2", Model("LL"), 1, id="mla-8-to-1"),
        pytest.param("4x2", "3x1", Model("LL"), 3, id="mla-4-to-3"),
        pytest.param("6x1", "2x2", Model("FF", kv_heads=2), 2, id="three-copies"),
    ],
)
def test_replicas_are_sent_once(pair, prefill, decode, model, heads_received, mode):
    engines, tokens = pair(prefill, decode, model=model, mode=mode), 4 * BLOCK_SIZE
    engines.assert_serves(new_prompt(tokens))
    mover = engines.consumer if mode == "pull" else engines.producer
    row_bytes = 2 * model.head_size * 4
    needed = heads_received * len(model.pattern) * tokens * row_bytes
    assert mover.stats["bytes_transferred"] == needed


@pytest.mark.parametrize(
    ("prefill", "decode", "pattern", "is_advised"),
    [
        ("1x1", "2x1", "FF", True),
        ("2x1", "2x2", "FF", False),
        ("1x1", "2x1", "LL", False),
    ],
)
def test_the_log_advises_a_block_size(
    pair, warnings, prefill, decode, pattern, is_advised
):
    pair(prefill, decode, model=Model(pattern)).assert_serves(new_prompt(100))
    advice = "pieces of 2 KiB, which is slow for long prompts. Pass --block-size=128"
    assert warnings(advice) == is_advised, "no advice, or a needless one"
