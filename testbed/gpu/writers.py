"""Measures what vLLM's cache writers store, against the encodings that we list.

Each writer stores one fixed token. Its bytes must lie where the encoding says, and two
writers that we would pair, as their encodings and value formats have the same names,
must store the same bytes.
"""

import functools
import hashlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from vllm import _custom_ops as ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.layouts.page_encodings import (
    PageEncoding,
    describe_page,
)
from vllm.distributed.kv_transfer.value_formats import value_format
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    MLAAttentionSpec,
    get_kv_quant_mode,
)

ROWS, HEADS, HEAD_SIZE = 64, 2, 64
# The order in memory of a page's heads (H), rows (N) and a row's content (C).
LAYOUTS = {"HNC": (0, 1, 2, 3), "NHC": (0, 2, 1, 3)}
_BACKENDS = "FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"
_CACHE_DTYPES = "auto", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"
_DEVICE = current_platform.device_type


class Writer(NamedTuple):
    """`write(page, slots)` stores the token at those rows of a `[1, H, N, C]` page."""

    name: str
    encoding: PageEncoding
    meaning: str
    page: torch.Tensor
    write: Callable[[torch.Tensor, torch.Tensor], object]


def token(count: int, *shape: int, seed: int = 0) -> torch.Tensor:
    """Copies of one token. Its values are exact in every format, so none is rounded."""
    values = torch.tensor([0.75, 1, 1.5, 2, 3, -0.75, -1, -1.5, -2, -3])
    draw = torch.randint(10, shape, generator=torch.Generator().manual_seed(seed))
    return values[draw].to(torch.bfloat16).expand(count, *shape).clone().to(_DEVICE)


def _page(spec: AttentionSpec, layout: str = "HNC") -> torch.Tensor:
    shape = 1, spec.num_heads, ROWS, spec.state_content_size_bytes
    options = {"dtype": torch.uint8, "device": _DEVICE}
    return torch.empty_permuted(shape, LAYOUTS[layout], **options).view(spec.dtype)


def _stored_as(cache_dtype: str) -> dict:
    dtype = torch.bfloat16 if cache_dtype == "auto" else torch.uint8
    return {"dtype": dtype, "kv_quant_mode": get_kv_quant_mode(cache_dtype)}


def _scale(value: float) -> torch.Tensor:
    return torch.tensor(value, device=_DEVICE)


def _names(
    backend: type, spec: AttentionSpec, cache_dtype: str
) -> tuple[PageEncoding, str]:
    layer = SimpleNamespace(
        get_attn_backend=lambda: backend, kv_cache_dtype=cache_dtype
    )
    return describe_page(backend, spec, "layer", ROWS), value_format(layer, spec)


def attention(name: str, cache_dtype: str, layout: str, config: VllmConfig) -> Writer:
    config.cache_config.cache_dtype = cache_dtype
    backend = AttentionBackendEnum[name].get_class()
    if not backend.supports_kv_cache_dtype(cache_dtype):
        raise NotImplementedError
    sizes = {"block_size": ROWS, "num_kv_heads": HEADS, "head_size": HEAD_SIZE}
    spec = backend.customize_spec(AttentionSpec(**sizes, **_stored_as(cache_dtype)))
    impl = backend.get_impl_cls()(HEADS, HEAD_SIZE, 1.0, HEADS, None, None, cache_dtype)
    layer = SimpleNamespace(_k_scale=_scale(2.0), _v_scale=_scale(0.5))

    def write(page: torch.Tensor, slots: torch.Tensor) -> None:
        key, value = (token(len(slots), HEADS, HEAD_SIZE, seed=n) for n in (0, 1))
        impl.do_kv_cache_update(layer, key, value, page, slots)

    names = _names(backend, spec, cache_dtype)
    return Writer(f"{name} {cache_dtype}", *names, _page(spec, layout), write)


def latent(cache_dtype: str, config: VllmConfig) -> Writer:
    """The writer that MLA's backends share."""
    config.cache_config.cache_dtype = cache_dtype
    backend = AttentionBackendEnum.TRITON_MLA.get_class()
    sizes = {"block_size": ROWS, "num_kv_heads": 1, "head_size": 576}
    spec = MLAAttentionSpec(**sizes, **_stored_as(cache_dtype))

    def write(page: torch.Tensor, slots: torch.Tensor) -> None:
        values = token(len(slots), 512), token(len(slots), 1, 64, seed=1)
        update = backend.get_impl_cls().do_kv_cache_update
        update(None, *values, page[:, 0], slots, cache_dtype, _scale(2.0))

    names = _names(backend, spec, cache_dtype)
    return Writer(f"MLA {cache_dtype}", *names, _page(spec), write)


def indexer(name: str, write: Callable, config: VllmConfig) -> Writer:
    """A sparse-attention indexer, whose `write` takes the page without its head."""
    config.cache_config.cache_dtype = "auto"
    backend = DeepseekV32IndexerBackend
    sizes = {"block_size": ROWS, "num_kv_heads": 1, "head_size": 132}
    spec = MLAAttentionSpec(**sizes, dtype=torch.uint8)
    names = _names(backend, spec, "auto")
    return Writer(name, *names, _page(spec), lambda p, slots: write(p[:, 0], slots))


def _cuda_indexer(page: torch.Tensor, slots: torch.Tensor) -> None:
    ops.indexer_k_quant_and_cache(token(len(slots), 128), page, slots, 128, "ue8m0")


def _written(writer: Writer, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which bytes a write sets, found on two backgrounds, and the page after it."""
    raw, results = writer.page.view(torch.uint8), []
    for background in 0, 255:
        raw.fill_(background)
        writer.write(writer.page, slots.to(_DEVICE))
        results.append(raw.cpu().clone(memory_format=torch.contiguous_format))
    return results[0] == results[1], results[0]


def is_placed_as_listed(writer: Writer) -> bool:
    """Whether every byte that is written lies in its own row, or at least its tile."""
    rows, tile = torch.arange(ROWS), writer.encoding.tile_rows
    # The row that owns each byte, found bit by bit. It is -1 where none writes.
    owner = _written(writer, rows)[0].long() - 1
    for bit in range(ROWS.bit_length() - 1):
        owner += _written(writer, rows[rows >> bit & 1 == 1])[0].long() << bit
    if views := [*writer.encoding.plane_views(owner)]:
        return all((view == rows.view(-1, tile, 1, 1)).all() for view in views)
    is_home = owner // tile == (rows // tile)[:, None]
    return bool(is_home.any() and (is_home | (owner < 0)).all())


def stored_bytes(writer: Writer) -> str:
    """A digest of the page, with the token in its first row."""
    page = _written(writer, torch.arange(1))[1]
    return hashlib.sha256(page.numpy().tobytes()).hexdigest()[:8]


def _makers(config: VllmConfig) -> Iterator[tuple[str, Callable[[], Writer]]]:
    for name, dtype, layout in itertools.product(_BACKENDS, _CACHE_DTYPES, LAYOUTS):
        yield name, functools.partial(attention, name, dtype, layout, config)
    for dtype in "auto", "fp8":
        yield "MLA", functools.partial(latent, dtype, config)
    yield "indexer", functools.partial(indexer, "indexer", _cuda_indexer, config)


def main(output: Path) -> bool:
    found: defaultdict[str, defaultdict[str, dict[str, None]]]
    found, faults = defaultdict(lambda: defaultdict(dict)), []
    output.write_text("")
    absent = {}
    load_general_plugins()
    with set_current_vllm_config(config := VllmConfig()):
        for name, make in _makers(config):
            try:
                writer = make()
            except ModuleNotFoundError as error:
                absent[f"{name} was not run: {error}"] = None
                continue
            except NotImplementedError:
                continue
            if not is_placed_as_listed(writer):
                faults.append(f"{writer.name} does not store {writer.encoding}")
            kind = f"{writer.encoding.name}, {writer.meaning}"
            found[kind][stored_bytes(writer)][writer.name] = None
    lines = []
    for encoding, by_bytes in found.items():
        for digest, names in by_bytes.items():
            lines.append(f"{encoding}: {digest} from {', '.join(names)}")
        if len(by_bytes) > 1:
            faults.append(f"writers of {encoding} store different bytes")
    output.write_text("\n".join([*lines, *absent, *faults]))
    return not faults


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
