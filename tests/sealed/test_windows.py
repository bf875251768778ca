"""A window's first block would be cached with tokens that the producer has dropped."""

from testbed.sim.engine import SimEngine
from testbed.sim.model import Model
from testbed.sim.pair import Pair, new_prompt


def test_larger_decode_blocks_are_refused():
    with (
        SimEngine(Model("SF"), "1x1") as producer,
        SimEngine(Model("SF"), "1x1", block_size=64) as consumer,
    ):
        pair = Pair(producer, consumer)
        pair.assert_failed(pair.decode(pair.prefill(new_prompt(178))))
