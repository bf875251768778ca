"""The partition that `stagewise check` advises is the best by vLLM's own planner."""

import itertools

from stagewise.check.models.capacity import GIB, RESERVE, USABLE, Stages, estimate
from stagewise.check.models.model import read_model
from stagewise.check.models.pair import Layout
from stagewise.check.models.weights import Weights
from testbed.sim.model import Model
from tests.check.test_capacity import QWEN, checkpoint

LAYER = 6 * GIB
# The simulated cache is far smaller, so its memory is too.
SCALE = 1 << 10
LONG = {"max_model_len": 8192, "hf_overrides": {"max_position_embeddings": 8192}}


def test_qwen_with_mtp_on_four_stages(start, tmp_path):
    model = read_model(str(checkpoint(tmp_path, QWEN, 0)))
    stages = Stages(model, Weights([LAYER] * 60, 0, 0, 0, [LAYER]), 8, 2, with_mtp=True)
    hint = estimate(stages, Layout(8, 4), 60, 80 * GIB)

    def planned(counts):
        ends = [0, *itertools.accumulate(counts)]
        weights = (stages.weight_bytes(*span) for span in itertools.pairwise(ends))
        memory = [int(80 * GIB * USABLE - RESERVE - each) // SCALE for each in weights]
        layout = f"1x4:{','.join(map(str, counts))}"
        toy = Model("GGGF" * 15, draft="F", state_heads=2)
        engine = start(layout, toy, role=None, memory=memory, **LONG)
        return engine.config.cache_config.kv_cache_size_tokens

    # With its draft layer, vLLM's own last stage is 16 long.
    no_longer = itertools.product(*[range(13, 17)] * 3, range(12, 16))
    held = {counts: planned(counts) for counts in no_longer if sum(counts) == 60}
    advised = held[tuple(hint.better_partition)]
    print(held)
    assert advised >= 0.98 * max(held.values())
    assert advised > 1.2 * held[15, 15, 15, 15]
