"""Blocks of any two sizes pair, each KV cache group by itself."""

import pytest

from testbed.sim.model import WINDOW, Model
from testbed.sim.pair import UNPROVEN, new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])


def sizes(prefill, decode):
    return {"p": {"block_size": prefill}, "d": {"block_size": decode}, "blocks": 128}


@modes
@pytest.mark.parametrize(
    ("prefill", "decode", "pattern", "size", "decode_size"),
    [
        ("1x1", "1x1", "FF", 64, 48),
        ("2x2", "1x3", "FFF", 32, 64),
        ("1x2", "2x2", "LLL", 48, 32),
        ("2x2", "1x2", "GFGF", 40, 56),
        ("1x2", "2x1", "CFCF", 24, 48),
    ],
)
def test_sizes(pair, prefill, decode, pattern, size, decode_size, mode):
    options = sizes(size, decode_size) | {"model": Model(pattern), "mode": mode}
    engines, prompt = pair(prefill, decode, **options), new_prompt(150)
    for each in new_prompt(2), prompt, new_prompt(260, start=prompt):
        engines.assert_serves(each)


@modes
@pytest.mark.parametrize(("size", "decode_size"), [(16, 24), (24, 16)])
def test_a_window_that_leaves_a_block_on_either_side(pair, size, decode_size, mode):
    engines = pair(
        "1x2", "1x1", model=Model("SF"), mode=mode, **sizes(size, decode_size)
    )
    for skipped in (16, 24, 48):
        for length in (skipped + WINDOW - 1, skipped + WINDOW):
            engines.assert_serves(new_prompt(length))


@pytest.mark.parametrize("skipped", [16, 24])
def test_such_a_prompt_is_computed_if_its_legs_are_sent_at_once(pair, skipped):
    """The decoder cannot know yet where the producer will stop."""
    engines = pair("1x1", "1x1", model=Model("SF"), mode="push", **sizes(16, 24))
    reply = engines.decode_early(prompt := new_prompt(skipped + WINDOW - 1), "early")
    engines.prefill(prompt, "early")
    engines.assert_computed(reply)
    engines.assert_drained()


@modes
@pytest.mark.parametrize(("prefill", "decode"), [("1x2", "4x1"), ("4x1", "1x2")])
def test_groups_whose_sizes_follow_from_tp(pair, prefill, decode, mode):
    model = Model("SSFSSF", kv_heads=1, window_heads=4)
    engines = pair(prefill, decode, model=model, mode=mode)
    groups = (
        [group.block_size for group in engine.scheduler.kv_cache_config.kv_cache_groups]
        for engine in (engines.producer, engines.consumer)
    )
    assert len({ours / theirs for ours, theirs in zip(*groups)}) == 2
    engines.assert_serves(new_prompt(300))


@pytest.mark.parametrize(
    ("mode", "producer"), [("pull", "older"), ("pull", "patched"), ("push", "patched")]
)
def test_a_shorter_prefix_of_a_loaded_window(pair, mode, producer):
    engines = pair("1x1", "1x1", model=Model("SF"), mode=mode, **sizes(16, 64))
    if producer == "older":
        engines.producer.leave_out_of_handshake("group_block_sizes")
    engines.assert_serves(prompt := new_prompt(64 + 64 + 50))
    shorter = new_prompt(64 + 64 + 1, start=prompt[: 64 + 64])
    engines.assert_right(engines.consumer.submit(shorter))


@modes
def test_what_a_load_leaves_of_its_last_block_is_zeroed(pair, mode):
    engines = pair("1x1", "1x1", model=Model("F"), mode=mode, **sizes(48, 64))
    (cache,) = engines.consumer.workers[0].caches.values()
    cache.fill_(float("nan"))
    reply = engines.decode(engines.prefill(new_prompt(70)))
    engines.run_until(lambda: reply.tokens)
    (blocks,) = engines.consumer.scheduler.kv_cache_manager.get_block_ids(reply.id)
    assert not cache[blocks[-1], :, 16:].isnan().any()
    engines.assert_transferred(reply)


def test_a_list_that_is_too_short_fails_its_request(pair):
    engines = pair("1x1", "1x2", **sizes(48, 32), **UNPROVEN)
    prefilled = engines.prefill(new_prompt(150))
    (blocks,) = prefilled.params["remote_block_ids"]
    changes = {"remote_block_ids": [blocks[1:]], "remote_checksum": None}
    engines.assert_failed(engines.decode(prefilled, **changes))
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_units_that_adjoin_move_as_one_piece(pair, mode):
    """Blocks of 96 and of 80 tokens have 30 units of 16 in this prompt."""
    sizes = {"block_size": 96}, {"block_size": 80}
    engines = pair("1x1", "1x1", *sizes, model=Model("F", kv_heads=1), mode=mode)
    engines.assert_serves(new_prompt(480))
    mover = engines.consumer if mode == "pull" else engines.producer
    assert 0 < mover.stats["num_descriptors"] <= 10
