"""What it costs, in time to first token, to confirm each read with the producer."""

import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import Comparison, Effort, interleave
from tests.testbed import models, pairs
from tests.testbed.engines import Engine


def _milliseconds(producer: Any, consumer: Any, length: int, turn: int) -> float:
    prompt, start = models.random_prompt(length, turn), time.perf_counter()
    pairs.disaggregate(producer, consumer, prompt, max_tokens=1)
    return 1000 * (time.perf_counter() - start)


def run(effort: Effort) -> Iterator[Comparison]:
    model = models.generated("speck")
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        producer, *consumers = (
            stack.enter_context(
                Engine(
                    model,
                    "1x2",
                    Path(logs),
                    connector={"kv_connector_extra_config": {"status_board": board}},
                )
            )
            for board in (True, False, True)
        )
        for engine in (producer, *consumers):
            engine.wait()
        for length in (32, 256, 1000):
            ask = {
                c: functools.partial(_milliseconds, producer, c, length)
                for c in consumers
            }
            plain, confirmed = interleave(ask, effort.rounds(100)).values()
            yield Comparison(
                "Time to first token, read confirmed",
                f"{length:,} tokens",
                "ms",
                confirmed,
                "unconfirmed",
                plain,
            )


def main() -> None:
    for result in run(Effort()):
        plain, confirmed = map(statistics.median, (result.baseline, result.samples))
        print(
            f"{result.case}: {plain:.1f} ms unconfirmed, {confirmed:.1f} ms "
            f"confirmed, {result.ratio - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
