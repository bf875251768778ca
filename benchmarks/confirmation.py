"""What it costs, in time to first token, to confirm each read with the producer."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.testbed import models, pairs
from tests.testbed.engines import Engine

ROUNDS = 150


def main() -> None:
    model = models.generated("llama")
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
            times: list[list[float]] = [[], []]
            for turn in range(2 * ROUNDS):
                prompt, start = models.random_prompt(length, turn), time.perf_counter()
                pairs.disaggregate(producer, consumers[turn % 2], prompt, max_tokens=1)
                times[turn % 2].append(1000 * (time.perf_counter() - start))
            plain, confirmed = map(statistics.median, times)
            print(
                f"{length:4} tokens: {plain:.1f} ms unconfirmed, {confirmed:.1f} ms "
                f"confirmed, {confirmed / plain - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
