"""A draft model on one side only."""

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])


def drafting(pattern, draft):
    return {"model": Model(pattern, draft=draft), "drafts": 1, "async_scheduling": True}


@modes
@pytest.mark.parametrize(("prefill", "decode"), [("1x1", "1x1"), ("2x2", "1x3")])
def test_a_draft_on_the_producer_alone(pair, prefill, decode, mode):
    sides = drafting("FFFF", "S"), {"model": Model("FFFF")}
    pair(prefill, decode, *sides, mode=mode).assert_serves(new_prompt(150))


@modes
def test_a_draft_on_the_decoder_alone_is_refused(pair, vllm_log, mode):
    engines = pair("1x2", "1x1", {"model": Model("FF")}, drafting("FF", "F"), mode=mode)
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "The producer lacks model.layers.2.mixer" in vllm_log.text
