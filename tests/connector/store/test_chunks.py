"""Layers with unequal numbers of KV heads have block sizes that follow from TP."""

from dataclasses import replace

import pytest

from testbed.sim.engine import SimEngine
from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
    build_offloading_config,
)

MODEL = Model("SSFSSF", kv_heads=4, window_heads=8, window=96)
LENGTH, WHOLE = 5 * CHUNK + 9, 5 * CHUNK
ROOM = {"memory": 1 << 21}


def block_sizes(engine):
    return {g.block_size for g in engine.scheduler.kv_cache_config.kv_cache_groups}


def test_each_group_takes_the_blocks_that_a_chunk_needs():
    with SimEngine(MODEL, "1x1", role=None, **ROOM) as engine:
        engine.config.kv_transfer_config = KVTransferConfig(
            kv_connector_extra_config={"chunk_tokens": 128}
        )
        config = build_offloading_config(
            engine.config, engine.scheduler.kv_cache_config
        )
    assert len({group.tokens_per_block for group in config.groups}) == 2
    usual = config.cache.blocks_per_chunk
    lengths = {
        group.tokens_per_block * getattr(group, "blocks_per_chunk", usual)
        for group in config.groups
    }
    assert lengths == {128}, "chunks of other lengths"


@pytest.mark.parametrize("sizes", [(16, 16), (16, 32), (32, 16)], ids=str)
def test_other_layouts_hit(start, sizes):
    """Their block hashes must be of one length, which is their smallest block's."""
    prompt, hashes = new_prompt(LENGTH), {"prefix_match_unit": 16, **ROOM}
    writer, *readers = (
        start(layout, MODEL, block_size=size, enable_prefix_caching=True, **hashes)
        for layout, size in zip(("2x2", "1x3", "4x1"), (*sizes, sizes[1]))
    )
    assert (block_sizes(writer) == block_sizes(readers[0])) == (sizes[0] == sizes[1])
    assert writer.serve(prompt) == 0
    assert [reader.serve(prompt) for reader in readers] == [WHOLE, WHOLE]


def test_pages_that_are_not_stored_by_row_are_tied_to_their_size(start):
    model = replace(MODEL, backend="CPU_ATTN", by_column=True)
    options = {"enable_prefix_caching": True, "prefix_match_unit": 16, **ROOM}
    engines = [start("1x1", model, block_size=n, **options) for n in (16, 32, 32)]
    prompt = new_prompt(LENGTH)
    assert [engine.serve(prompt) for engine in engines] == [0, 0, WHOLE]


def test_ranks_whose_heads_may_be_copies_are_taken_to_differ(start):
    """The configuration does not say which layers have two heads."""
    model, prompt = Model("SFSF", kv_heads=4, window_heads=2), new_prompt(LENGTH)
    assert [start("4x1", model).serve(prompt), start("4x2", model).serve(prompt)] == [
        0,
        WHOLE,
    ]
    assert start("2x1", model).serve(prompt) == 0
