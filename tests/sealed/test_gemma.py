"""Gemma 4's window and global layers get block sizes that depend on TP apart."""

from testbed.families.case import Case, runner


def test_unequal_factors_are_refused():
    with runner("Hopper") as run:
        for size, prefill, decode in ("26B", "4x2", "8x1"), ("31B", "8x1", "16x1"):
            kind, message = run(Case(f"Gemma 4 {size}", prefill, decode, "pull"))
            assert kind == "request", f"{kind}: {message}"
            assert "the same tensor parallel size" in message
        assert run(Case("Gemma 4 26B", "4x2", "4x1", "pull")).kind == "works"
        assert run(Case("Gemma 4 26B", "1x1", "2x1", "pull")).kind == "works"
