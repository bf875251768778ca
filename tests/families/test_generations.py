"""Hopper and Blackwell pair, and share a store, only where they store alike."""

import json

import pytest

from testbed.families.case import GPUS, Case, runner

pytestmark = pytest.mark.slow
FP8, E5M2 = "--kv-cache-dtype=fp8", "--kv-cache-dtype=fp8_e5m2"
TRITON, FLASHINFER = (f"--attention-backend={n}" for n in ("TRITON_ATTN", "FLASHINFER"))


@pytest.fixture(scope="module")
def describe():
    with runner(GPUS[0]) as hopper, runner(GPUS[1]) as blackwell:

        def describe(gpu, family, *settings):
            run = hopper if gpu == "Hopper" else blackwell
            kind, text = run(Case(family, "1x1", "1x1", "describe", settings))
            assert kind == "works", text
            return json.loads(text)

        yield describe


@pytest.mark.parametrize("family", ["DeepSeek V3.2", "Kimi K3.1", "DeepSeek V4"])
def test_an_fp8_indexer_differs(describe, family):
    (told, stored), (other_told, other_stored) = (describe(gpu, family) for gpu in GPUS)
    assert told[1] != other_told[1] and stored != other_stored


@pytest.mark.parametrize("settings", [(), (FP8,)])
@pytest.mark.parametrize("family", ["Llama 3 70B", "Kimi K2"])
def test_ordinary_attention_pairs(describe, family, settings):
    told, other_told = (describe(gpu, family, *settings)[0] for gpu in GPUS)
    assert told[1] and told == other_told


def test_one_backend_shares_a_store(describe):
    hopper, blackwell = (describe(gpu, "Llama 3 70B", FP8, TRITON) for gpu in GPUS)
    assert hopper == blackwell


def test_e5m2_differs_by_backend(describe):
    one, other = (
        describe("Hopper", "Llama 3 70B", E5M2, b) for b in (TRITON, FLASHINFER)
    )
    assert one[0] != other[0] and one[1] != other[1]
