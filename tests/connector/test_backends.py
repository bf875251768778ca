"""Two engines may have different attention backends, if these store pages alike."""

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])


def with_backend(name, **options):
    by_column = name in ("CPU_ATTN", "NEW_ATTN")
    return {"model": Model("FF", backend=name, by_column=by_column), **options}


@modes
def test_backends_that_store_alike(pair, mode):
    sides = with_backend("FLASH_ATTN"), with_backend("TRITON_ATTN")
    pair("1x1", "2x1", *sides, mode=mode).assert_serves(new_prompt(100))


@modes
def test_backends_that_do_not(pair, vllm_log, mode):
    sides = with_backend("CPU_ATTN"), with_backend("TRITON_ATTN")
    engines = pair("1x2", "1x1", *sides, mode=mode)
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "model.layers.0.mixer is stored as rows of" in vllm_log.text
    assert "the same --attention-backend" in vllm_log.text


@modes
@pytest.mark.parametrize("size", [48, 64])
def test_a_page_with_its_keys_by_column_is_cut_by_column(pair, mode, size):
    sides = (with_backend("CPU_ATTN", block_size=each) for each in (32, size))
    pair("2x1", "1x2", *sides, mode=mode).assert_serves(new_prompt(150))


@modes
def test_a_page_of_unknown_encoding_is_not_cut(pair, vllm_log, mode):
    sides = (with_backend("NEW_ATTN", block_size=each) for each in (32, 64))
    engines = pair("1x1", "1x1", *sides, mode=mode)
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "The blocks of model.layers.0.mixer hold" in vllm_log.text
    assert "Pass --block-size=64 to both engines" in vllm_log.text


@modes
def test_but_its_blocks_are_cut_between_its_pages(pair, mode):
    model = Model("FF", backend="NEW_ATTN", by_column=True, kernel_block=16)
    sides = {"block_size": 48}, {"block_size": 32}
    pair("1x2", "2x1", *sides, model=model, mode=mode).assert_serves(new_prompt(150))


def test_which_backends_store_rows():
    from vllm.distributed.kv_transfer.row_backends import is_row_backend

    assert is_row_backend("TRITON_ATTN", on_cuda=False)
    assert not is_row_backend("CPU_ATTN", on_cuda=False)
