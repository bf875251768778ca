"""What it costs, in time to first token, to confirm each read with the producer."""

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Comparison, Effort
from benchmarks.service import Service, measure, starts
from testbed import models
from testbed.engines.servers import Engine


def _prompts(length: int, turn: int) -> list[list[int]]:
    return [models.random_prompt(length, 4 * turn + i) for i in range(4)]


@contextlib.contextmanager
def _services() -> Iterator[dict[str, Service]]:
    """Two decoders that share a producer."""
    model = models.generated("speck")
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        producer, plain, confirming = (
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
        for engine in (producer, plain, confirming):
            engine.wait()
        yield {
            "unconfirmed": Service(producer, plain),
            "confirmed": Service(producer, confirming),
        }


def run(effort: Effort) -> Iterator[Comparison]:
    name, how = (
        "Time to first token, read confirmed",
        Service.milliseconds_to_first_token,
    )
    results = {
        length: Comparison(name, f"{length:,} tokens", "ms", [], "unconfirmed", [])
        for length in (32, 256, 1000)
    }
    for _ in starts(effort):
        with _services() as services:
            for length, result in results.items():
                prompts = functools.partial(_prompts, length)
                means = measure(services, how, prompts, effort.rounds(10))
                result.samples.append(means["confirmed"])
                result.baseline.append(means["unconfirmed"])
    yield from results.values()


def main() -> None:
    for result in run(Effort()):
        plain, confirmed = map(statistics.median, (result.baseline, result.samples))
        print(
            f"{result.case}: {plain:.1f} ms unconfirmed, {confirmed:.1f} ms "
            f"confirmed, {result.ratio - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
