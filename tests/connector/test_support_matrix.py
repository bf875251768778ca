"""Every row of features and refusals in docs/support.md is true."""

import re

import pytest

from testbed.setup.cache import CHECKOUT
from testbed.sim.model import BLOCK_SIZE, Model
from testbed.sim.pair import new_prompt

PATTERNS = {
    "dense": "FFFFFFFF",
    "sliding window": "SSSFSSSF",
    "chunked": "CCCFCCCF",
    "MLA": "LLLLLLLL",
    "Mamba": "MM-FMM-F",
    "GDN": "GGGFGGGF",
}
BIDIRECTIONAL = {"bidirectional_kv_xfer": True, "decoder_kv_blocks_ttl": 0}


DRAFTING = {"model": Model("F" * 8, 12, "F"), "drafts": 1, "async_scheduling": True}
# Changes to the model, to both engines, and to the decoder.
FEATURES = {
    "": ({}, {}, {}),
    "one KV head": ({"kv_heads": 1}, {}, {}),
    "a draft model": ({"draft": "F"}, {}, {}),
    "the host buffer": ({}, {"host_buffer": True}, {}),
    "`bidirectional_kv_xfer`": ({}, {"extra": BIDIRECTIONAL}, {}),
    "larger decode blocks": ({}, {}, {"block_size": 2 * BLOCK_SIZE}),
    "blocks of 48 and 32 tokens": ({}, {"block_size": 48}, {"block_size": 32}),
    "blocks of 48 and 32 tokens, and an unknown backend": (
        {"backend": "NEW_ATTN"},
        {"block_size": 48},
        {"block_size": 32},
    ),
    "blocks of 48 and 32 tokens, and the host buffer": (
        {},
        {"block_size": 48, "host_buffer": True},
        {"block_size": 32},
    ),
    "a draft on the decoder alone": ({}, {}, DRAFTING),
    "[stage-aware groups](grouping.md)": ({}, {"regroup": True, "memory": 4 << 20}, {}),
    "a packed layout": ({}, {"env": {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}}, {}),
    "decode context parallelism": ({}, {}, {"dcp": 2}),
}


def rows():
    page = (CHECKOUT / "docs/support.md").read_text()
    for line in re.findall(r"^\|(.*\| \d+x\d+ \|.*)\|$", page, flags=re.M):
        kind, prefill, decode, modes, feature, *refusal = map(
            str.strip, line.split("|")
        )
        for mode in modes.split(", "):
            words = re.findall(r"\w+", f"{kind} {prefill} {decode} {mode} {feature}")
            row = (kind, prefill, decode, mode, feature, refusal)
            yield pytest.param(row, id="-".join(words))


@pytest.mark.matrix
@pytest.mark.parametrize("row", [*rows()])
def test_row(pair, vllm_log, row):
    kind, prefill, decode, mode, feature, refusal = row
    shape, both, d = FEATURES[feature]
    model = Model(PATTERNS[kind], **{"kv_heads": 12} | shape)
    when, message = refusal or (None, None)

    def start():
        options = {"p": {"role": "kv_producer"}, "d": d, "mode": mode, "blocks": 128}
        return pair(prefill, decode, model=model, **options, **both)

    if when == "start-up":
        with pytest.raises(NotImplementedError, match=re.escape(message.strip("`"))):
            start()
    elif when == "handshake":
        engines = start()
        engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
        assert message.strip("`") in vllm_log.text, "the log gives no cure"
    else:
        assert not refusal
        start().assert_serves(new_prompt(200))
