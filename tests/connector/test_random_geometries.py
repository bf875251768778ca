"""Seeded random geometries are byte-exact over real NIXL.

`test_random_cases.py` draws layers and stages. This draws how each side pages them.
"""

import random
from unittest.mock import patch

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import (
    NixlBaseConnectorWorker,
)

CASES, IN_MAKE_TEST = 1000, 24
PATTERNS = ["F", "SF", "CF", "L", "WL", "MF", "GF", "GL", "MSF"]
LAYOUTS = ["LBHNC", "LBHNC", "LBNHC", "BLHNC", "BLNHC", "BHLNC"]
MOST_WORKERS = 8


def random_side(rng, model, tps):
    """A layout, and the options of its engine."""
    tp = rng.choice(tps)
    pp = rng.randint(1, min(3, MOST_WORKERS // tp))
    size = (model.kernel_block or 8) * rng.randint(2, 7)
    options = {"block_size": size, "async_scheduling": rng.random() < 0.5}
    if model.uses_mla and "W" not in model.pattern and tp % 2 == 0:
        options["dcp"] = rng.choice([1, 2])
    return f"{tp}x{pp}", options


def random_geometry(seed):
    rng = random.Random(seed)
    letters, heads = rng.choice(PATTERNS), rng.choice([1, 2, 6, 12, 24])
    layout = rng.choice(LAYOUTS)
    is_plain = letters in ("F", "L")
    if layout == "BHLNC" and not is_plain:
        layout = "BLHNC"
    is_by_column = (
        layout in ("LBHNC", "BLHNC") and "L" not in letters and rng.random() < 0.3
    )
    model = Model(
        "".join(rng.sample(letters * 3, 3 * len(letters))),
        kv_heads=heads,
        window_heads=rng.choice([None, 24]) if letters == "SF" else None,
        window=rng.choice([24, 48, 64]),
        head_size=16,
        state_heads=24,
        dim_first=rng.random() < 0.3,
        kernel_block=rng.choice([None, 8]) if layout.startswith("L") else None,
        backend="CPU_ATTN" if is_by_column else "TRITON_ATTN",
        by_column=is_by_column,
    )
    tps = [n for n in (1, 2, 3, 4, 6, 8) if max(n, heads) % min(n, heads) == 0]
    (prefill, p), (decode, d) = (random_side(rng, model, tps) for _ in "pd")
    if p.get("dcp") == d.get("dcp") == 2:
        p["cp_kv_cache_interleave_size"] = d["cp_kv_cache_interleave_size"] = 8
        d["dcp"] = 1 if model.has_state else 2
    both = {
        "model": model,
        "mode": rng.choice(["pull", "push"]),
        "blocks": 400,
        "env": {"VLLM_KV_CACHE_LAYOUT": layout},
    }
    return (prefill, decode, p, d), both


def seeds(count):
    return [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed >= count))
        for seed in range(CASES)
    ]


@pytest.mark.matrix
@pytest.mark.parametrize("seed", seeds(IN_MAKE_TEST))
def test_geometry(pair, seed):
    sides, both = random_geometry(seed)
    print(sides, both)
    engines, prompt = pair(*sides, **both), new_prompt(random.randint(2, 250))
    engines.assert_serves(prompt)
    # Both engines may have the start of this one in their prefix caches.
    shared = prompt[: random.randint(1, len(prompt))]
    engines.assert_serves(new_prompt(len(shared) + random.randint(2, 200), shared))


@pytest.mark.matrix
@pytest.mark.parametrize("seed", seeds(IN_MAKE_TEST // 4)[::5])
def test_one_moved_offset_is_noticed(pair, seed):
    """Each worker takes one byte range from, or to, four bytes further on."""
    plan = NixlBaseConnectorWorker._tp_byte_ranges

    def moved(*args, **options):
        layers = plan(*args, **options)
        for ranges in layers[0].values():
            offset, remote_offset, size, *units = ranges[0]
            ranges[0] = offset, remote_offset + 4 * (size > 4), max(size - 4, 2), *units
        return layers

    sides, both = random_geometry(seed)
    with (
        patch.object(NixlBaseConnectorWorker, "_tp_byte_ranges", moved),
        pytest.raises(AssertionError, match="wrong tokens"),
    ):
        pair(*sides, **both).assert_serves(new_prompt(250))
