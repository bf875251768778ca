"""Full engines as contenders.

Two starts of one engine differ in speed by as much as 5%, for as long as they run.
So a sample is a whole start, and more rounds cannot make up for fewer starts.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.results import Effort, interleave
from testbed import models
from testbed.engines.servers import process_tree, wait_until
from testbed.judges import pairs

_STARTS = 6
NEW_TOKENS = 16

Prompts = Sequence[list[int]]


def starts(effort: Effort) -> range:
    return range(effort.pick(_STARTS, 1))


class Service:
    """One engine, or a prefill and a decode engine.

    It is frozen between turns, as vLLM's workers spin for a while after each step.
    """

    def __init__(self, *engines: Any) -> None:
        self._engines = engines
        self._processes = [p for e in engines for p in process_tree(e.process.pid)]
        self.first_tokens: list[list[int]] = []
        self._prompt_tokens = self._num_requests = 0
        self._freeze()

    @contextlib.contextmanager
    def counting_cpu(self, samples: list[float]) -> Iterator[None]:
        """Appends the milliseconds of CPU that its processes took for a request."""

        def used() -> float:
            return float(sum(sum(p.cpu_times()[:2]) for p in self._processes))

        seconds, requests = used(), self._num_requests
        yield
        samples.append(1000 * (used() - seconds) / (self._num_requests - requests))

    def _freeze(self) -> None:
        for process in self._processes:
            process.suspend()

    @contextlib.contextmanager
    def _turn(self, prompts: Prompts = ()) -> Iterator[None]:
        for process in self._processes:
            process.resume()
        untimed = models.random_prompt(8, 0)  # It absorbs the cost of waking.
        self._ask(untimed, 1)
        self._num_requests += 1 + len(prompts)
        self._prompt_tokens += sum(len(each) - 1 for each in (untimed, *prompts))
        yield
        self._freeze()

    def _ask(self, prompt: list[int], max_tokens: int) -> list[int]:
        if len(self._engines) == 1:
            reply = self._engines[0].complete(prompt, max_tokens=max_tokens)
        else:
            reply = pairs.disaggregate(
                *self._engines, prompt, max_tokens=max_tokens, with_id=True
            )
        tokens: list[int] = reply["choices"][0]["token_ids"]
        assert len(tokens) == max_tokens
        return tokens

    def milliseconds_to_first_token(self, prompts: Prompts) -> float:
        """Asks one at a time."""
        times = []
        with self._turn(prompts):
            for prompt in prompts:
                start = time.perf_counter()
                self.first_tokens.append(self._ask(prompt, 1))
                times.append(1000 * (time.perf_counter() - start))
        return statistics.geometric_mean(times)

    def tokens_per_second(self, prompts: Prompts) -> float:
        """Asks all at once."""
        with self._turn(prompts), ThreadPoolExecutor(len(prompts)) as clients:
            start = time.perf_counter()
            list(clients.map(self._ask, prompts, [NEW_TOKENS] * len(prompts)))
            return len(prompts) * NEW_TOKENS / (time.perf_counter() - start)

    def assert_transferred(self) -> None:
        decoder = self._engines[-1]
        with self._turn():
            wait_until(lambda: decoder.tokens_received >= self._prompt_tokens, "all KV")


def measure(
    services: Mapping[str, Service],
    how: Callable[[Service, Prompts], float],
    prompts: Callable[[int], Prompts],
    rounds: int,
) -> dict[str, float]:
    """Each service's geometric mean over rounds. All get the same prompts in each."""

    def take_turn(service: Service, turn: int) -> float:
        return how(service, prompts(turn))

    turns = {name: functools.partial(take_turn, s) for name, s in services.items()}
    return {
        name: statistics.geometric_mean(values)
        for name, values in interleave(turns, rounds).items()
    }
