"""Each kind of cache moves between stages that hold any mix of layers."""

import pytest

from testbed.sim.model import BLOCK_SIZE, WINDOW, Model, answer
from testbed.sim.pair import new_prompt

PRODUCER = {"role": "kv_producer"}
modes = pytest.mark.parametrize("mode", ["pull", "push"])


@modes
@pytest.mark.parametrize("pattern", ["FFFF", "MFMF"])
@pytest.mark.parametrize(("prefill", "decode"), [("4x1", "1x1"), ("1x1", "4x1")])
def test_replicated_heads(pair, mode, pattern, prefill, decode):
    engines = pair(prefill, decode, model=Model(pattern, kv_heads=2), mode=mode)
    engines.assert_serves(new_prompt(100))


@modes
@pytest.mark.parametrize(
    ("pattern", "decode"),
    [
        ("MMFFMF", "1x1"),
        *((p, "1x2") for p in ["MMFFMF", "FGGGGF", "MMLLML", "WWLLWL"]),
    ],
)
def test_stages_with_one_kind_of_layer(pair, mode, pattern, decode):
    """Only one side's first stage has both kinds."""
    model = Model(pattern, kernel_block=16)
    engines = pair("2x3", decode, model=model, mode=mode, blocks=128, p=PRODUCER)
    engines.assert_serves(new_prompt(200))


@modes
@pytest.mark.parametrize(
    ("prefill", "decode"), [("1x4", "1x1"), ("1x1", "2x4"), ("1x3:4,0,4", "1x4")]
)
def test_stages_without_kv(pair, mode, prefill, decode):
    engines = pair(prefill, decode, model=Model("--MF--MF"), mode=mode)
    prompt = new_prompt(4 * BLOCK_SIZE)
    engines.assert_serves(prompt)
    engines.assert_serves_from_cache(prompt)


@modes
def test_draft_layers(pair, mode):
    engines = pair("1x2", "2x3", model=Model("F" * 6, draft="FF"), mode=mode)
    assert "model.layers.7.mixer" in engines.consumer.stage(-1)[0].layers
    engines.assert_serves(new_prompt(100))


def test_a_draft_on_one_side_is_refused(pair, vllm_log):
    engines = pair("1x2", "1x3", d={"model": Model("F" * 8, draft="F")})
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "Serve the same model and draft model" in vllm_log.text


@modes
@pytest.mark.parametrize(("prefill", "decode"), [("2x1", "1x1"), ("2x2", "1x3")])
def test_host_buffers(pair, mode, prefill, decode):
    engines = pair(
        prefill, decode, mode=mode, host_buffer=True, max_num_batched_tokens=50
    )
    for worker in engines.producer.workers + engines.consumer.workers:
        assert worker.connector.connector_worker.host_xfer_buffers
    # The last chunk needs a new block, and then does not.
    for length in (300, 60):
        engines.assert_serves(new_prompt(length))


@pytest.mark.parametrize(
    ("pattern", "length"), [("SFSF", WINDOW + 2 * BLOCK_SIZE - 1), ("CFCF", 2 * WINDOW)]
)
@modes
def test_a_prompt_that_ends_where_the_window_leaves_a_block(
    pair, mode, pattern, length
):
    engines = pair("1x1", "1x1", model=Model(pattern), mode=mode)
    for nearby in (length - 1, length, length + 1):
        engines.assert_serves(new_prompt(nearby))


def test_a_window_that_leaves_only_the_smaller_block(pair):
    engines = pair("1x1", "1x1", model=Model("SFSF"), d={"block_size": 2 * BLOCK_SIZE})
    for blocks in (1, 2):
        engines.assert_serves(new_prompt(WINDOW + blocks * BLOCK_SIZE - 1))


def test_a_producer_that_drops_that_block_is_not_read(pair):
    engines = pair("1x1", "1x1", model=Model("SFSF"))
    as_stock = engines.producer.scheduler.connector.connector_scheduler
    as_stock._last_token_leaves_block = lambda _: False
    prefilled = engines.prefill(new_prompt(WINDOW + BLOCK_SIZE - 1))
    reply = engines.decode(prefilled, remote_keeps_window=None)
    engines.run_until(lambda: reply.finish_reason)
    assert reply.tokens == answer(reply.prompt, 4)
    engines.assert_released(prefilled)


@modes
@pytest.mark.parametrize(
    ("pattern", "length"), [("SFSF", WINDOW + 2 * BLOCK_SIZE - 1), ("CFCF", 2 * WINDOW)]
)
def test_a_router_may_keep_the_prefills_token(pair, mode, pattern, length):
    engines = pair("1x1", "1x1", model=Model(pattern), mode=mode)
    for nearby in range(length - 2, length + 2):
        prefilled = engines.prefill(new_prompt(nearby))
        assert prefilled.tokens == answer(prefilled.prompt, 1)
        prefilled.prompt = prefilled.prompt + prefilled.tokens
        engines.assert_right(reply := engines.decode(prefilled))
        assert engines.consumer.executor.first_computed[reply.id] >= nearby - 1
        engines.assert_released(prefilled)


@modes
def test_but_not_where_vllm_stops_the_prefill_short(pair, mode):
    engines = pair("1x1", "1x1", model=Model("MF"), mode=mode)
    prefilled = engines.prefill(new_prompt(100))
    prefilled.prompt = prefilled.prompt + prefilled.tokens
    engines.assert_failed(reply := engines.decode(prefilled))
    assert "Make the router drop it" in reply.error
    engines.assert_released(prefilled)


@pytest.mark.parametrize(("chunk", "block_size"), [(24, 32), (64, 48)])
def test_a_chunk_that_is_no_multiple_of_the_block_size(pair, chunk, block_size):
    """The decoder has cached only the last chunk of a longer prompt."""
    engines = pair("1x1", "1x1", model=Model("CF", window=chunk), block_size=block_size)
    for length in range(101, 260, 28):
        engines.finish(engines.decode(engines.prefill(prompt := new_prompt(300))))
        engines.assert_right(engines.consumer.submit(prompt[:length]))
