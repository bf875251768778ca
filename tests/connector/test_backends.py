"""Two engines may have different attention backends, if these store pages alike."""

from types import SimpleNamespace

import pytest

from testbed.setup.cache import ON_0_35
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
    if ON_0_35:
        from vllm.distributed.kv_transfer.row_backends import is_row_backend
    else:
        from vllm.distributed.kv_transfer.layouts.row_backends import is_row_backend

    assert is_row_backend("TRITON_ATTN", on_cuda=False)
    assert not is_row_backend("CPU_ATTN", on_cuda=False)


def in_e5m2(backend):
    """The layers say that they hold that, though they compute in whole numbers."""

    def prepare(worker):
        for layer in worker.layers.values():
            layer.kv_cache_dtype = "fp8_e5m2"

    return with_backend(backend, prepare=prepare)


@modes
def test_e5m2_from_backends_that_store_other_bytes(pair, vllm_log, mode):
    engines = pair(
        "1x1", "1x1", in_e5m2("TRITON_ATTN"), in_e5m2("FLASHINFER"), mode=mode
    )
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "the same --attention-backend and cache dtypes" in vllm_log.text
    alike = in_e5m2("FLASHINFER"), in_e5m2("FLASHINFER")
    pair("1x1", "1x1", *alike, mode=mode).assert_serves(new_prompt(100))


def test_what_the_bytes_mean(start):
    from vllm.distributed.kv_transfer.value_formats import PLAIN, value_format

    def of(**options):
        engine = start("1x1", role=None, **options)
        layer = engine.workers[0].layers["model.layers.0.mixer"]
        return value_format(layer, layer.get_kv_cache_config(engine.config).spec)

    assert (
        of(**with_backend("FLASH_ATTN")) == of(**with_backend("TRITON_ATTN")) == PLAIN
    )
    assert of(**with_backend("NEW_ATTN")) == "values as stored on cpu"
    assert of(**in_e5m2("TRITON_ATTN")) == "torch.float8_e4m3fn"


def test_what_the_bytes_mean_on_amd_gpus(start, monkeypatch):
    """Ordinary attention pairs across generations, unless its pages are reordered."""
    from vllm.distributed.kv_transfer import value_formats

    engine = start("1x1", role=None, **with_backend("ROCM_ATTN"))
    layer = engine.workers[0].layers["model.layers.0.mixer"]

    def on(gpu, is_interleaved):
        monkeypatch.setattr(value_formats, "_hardware", lambda: gpu)
        layer.impl = SimpleNamespace(_use_interleaved_v_cache=is_interleaved)
        spec = layer.get_kv_cache_config(engine.config).spec
        return value_formats.value_format(layer, spec)

    assert on("rocm 9.4", False) == on("rocm 9.5", False) != on("rocm 9.5", True)
