"""Layouts in which a block holds all of a stage's layers."""

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt


def test_a_producer_with_stages(pair):
    options = {"env": {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}, "p": {"role": "kv_producer"}}
    pair("1x2", "1x1", **options).assert_serves(new_prompt(100))


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize("layout", ["BLHNC", "BHLNC", "BLNHC"])
def test_stages_on_both_sides(pair, layout, mode):
    options = {"env": {"VLLM_KV_CACHE_LAYOUT": layout}, "model": Model("F" * 7)}
    engines = pair("2x2:1,6", "1x3", mode=mode, **options)
    engines.assert_serves(new_prompt(100))
