"""Gemma 4's window and global layers get block sizes that depend on TP apart."""

import pytest

from testbed.families.case import Case


@pytest.mark.parametrize(
    ("size", "prefill", "decode", "mode"),
    [
        pytest.param("26B", "4x2", "8x1", "pull", id="26B-pull"),
        pytest.param("31B", "8x1", "16x1", "pull", id="31B-pull"),
        # The largest blocks are equal here, but belong to different layers.
        pytest.param("26B", "2x1", "8x1", "push", id="26B-push"),
    ],
)
def test_unequal_factors_are_refused(on_hopper, size, prefill, decode, mode):
    case = Case(f"Gemma 4 {size}", prefill, decode, mode)
    kind, message = on_hopper(case)
    assert kind == "request", f"{kind}: {message}"
    assert "Pass --disable-hybrid-kv-cache-manager" in message
    cured = case._replace(settings=("--disable-hybrid-kv-cache-manager",))
    assert on_hopper(cured).kind == "works"
