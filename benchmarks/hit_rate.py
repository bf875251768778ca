"""What handing out runs of blocks costs the prefix cache."""

from collections.abc import Iterator

from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result
from benchmarks.rig import TINY, Rig

POOLS = (4096, 16384, 65536)


def _percent(role: str, blocks: int, runs: bool, requests: int) -> float:
    with Remote(Rig, TINY, "1x1", blocks=blocks, extra={"block_runs": runs}) as rig:
        return float(100 * rig.age(role, requests))


def run(effort: Effort) -> Iterator[Result]:
    """The trace is seeded and nothing is timed, so there is one round."""
    for blocks in effort.pick(POOLS, POOLS[:1]):
        for role in ("prefill", "decode"):
            ours, strict = (
                _percent(role, blocks, runs, effort.aging) for runs in (True, False)
            )
            yield Comparison(
                "Prefix hits with runs of blocks",
                f"{role}, {blocks:,} blocks",
                "%",
                [ours],
                "without",
                [strict],
                at_least=(strict - 1) / strict,
            )
