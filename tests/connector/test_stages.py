"""Stages that hold little of the model still agree with the others."""

import copy

import pytest

from testbed.sim.engine import run_until
from testbed.sim.model import Model, answer
from testbed.sim.pair import new_prompt
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState


def assert_answers(engine):
    reply = engine.submit(new_prompt(200))
    run_until(lambda: reply.finish_reason, engine)
    assert reply.tokens == answer(reply.prompt, 4)


def choose_block_size(worker):
    current_platform.update_block_size_for_backend(worker.vllm_config)


@pytest.mark.parametrize("pattern", ["MMMMFM", "FMMMMM", "--MMMF"])
def test_stages_agree_on_the_block_size(start, pattern):
    options = {"role": None, "block_size": None, "prepare": choose_block_size}
    whole = start("1x1", Model(pattern), **options)
    staged = start("2x3", Model(pattern), **options)
    sizes = {worker.vllm_config.cache_config.block_size for worker in staged.workers}
    assert len(sizes) == 1, "the stages disagree"
    assert sizes == {whole.config.cache_config.block_size} == {128}
    assert_answers(staged)


@pytest.mark.parametrize(
    ("pattern", "layout", "memory"),
    [
        ("MFMF--", "1x3", [1 << 20, 1 << 20, 0]),
        ("FFFF", "1x3:2,0,2", [1 << 20, 0, 1 << 20]),
    ],
)
def test_a_stage_without_kv_does_not_limit_the_pool(start, pattern, layout, memory):
    without = start("1x2", Model(pattern.strip("-")), role=None, memory=1 << 20)
    engine = start(layout, Model(pattern), role=None, memory=memory)
    blocks = {worker.kv_cache_config.num_blocks for worker in engine.workers}
    assert blocks == {without.scheduler.kv_cache_config.num_blocks}
    assert_answers(engine)


def test_the_gpu_runner_skips_state_copies_on_a_stage_without_state(start):
    engine = start("1x2", Model("MMFF"), role=None)
    state = object.__new__(MambaHybridModelState)
    state.cache_config, state.prefix_caching = engine.config.cache_config, True
    state._use_replayssm_trackers, state._mamba_state_copy_funcs = False, None
    state.initialize_kv_cache(engine.stage(1)[0].kv_cache_config, None)
    assert not state.prefix_caching


def test_a_stage_whose_nixl_fails_to_start_stops_the_others(start):
    def break_nixl(worker):
        if worker.stage == 1:
            worker.vllm_config.kv_transfer_config = broken = copy.copy(
                worker.vllm_config.kv_transfer_config
            )
            broken.kv_connector_extra_config = {"backends": 7}

    with pytest.raises(RuntimeError, match="failed to start on pipeline stage 1"):
        start("1x3", prepare=break_nixl)
