"""One long prompt's KV between aged pools, beside raw NIXL and Mooncake."""

import contextlib
import functools
import statistics
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import mooncake
from benchmarks.raw_nixl import RawSide
from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, Skipped, interleave
from benchmarks.rig import LLAMA_70B, TINY, Rig, cache_bytes
from testbed.layout import Layout
from testbed.sim.pair import new_prompt

# With unequal TP sizes a page is cut by head, so there are no runs to merge.
PAIRS = [("1x2", "1x2"), ("4x2", "4x2"), ("2x2", "1x4")]
OPERATIONS = {"pull": "READ", "push": "WRITE"}
# vLLM's default for pull is 4 for each worker. They spin, and there may be few cores.
NIXL_THREADS = 0
# The pace of an engine that is decoding. At vLLM's idle pace the two loops take a good
# part of two cores, which TCP needs.
PAUSE_SECONDS = 0.01
STRICT = ", strict eviction order"


@contextlib.contextmanager
def _thawed(sides: list[Remote]) -> Iterator[None]:
    for side in sides:
        side.thaw()
    yield
    for side in sides:
        side.freeze()


class _Race:
    """The contenders for one pair of layouts. Each returns seconds."""

    def __init__(
        self, stack: contextlib.ExitStack, layouts: tuple[str, str], effort: Effort
    ) -> None:
        self._stack, self._layouts, self._effort = stack, layouts, effort
        self._model, self._tokens = effort.pick((LLAMA_70B, 8192), (TINY, 512))
        self._backed: list[Remote] = []
        self.contenders: dict[str, Callable[[int], float]] = {}
        self.descriptors: dict[str, list[int]] = defaultdict(list)
        self.polling: dict[str, list[float]] = defaultdict(list)

    def _add(self, name: str, start: Callable[[str, str], Remote]) -> None:
        sides = map(start, self._layouts, ("kv_producer", "kv_consumer"))
        pair = [self._stack.enter_context(s) for s in sides]
        with ThreadPoolExecutor() as pool:
            requests = [self._effort.aging] * 2
            roles = ["prefill", "decode"]
            list(pool.map(lambda rig, *args: rig.age(*args), pair, roles, requests))
        self._enter(name, pair, functools.partial(self._request, name, pair))

    def _enter(
        self, name: str, sides: list[Remote], move: Callable[[int], float]
    ) -> None:
        """Its processes are frozen except in its turn, as even idle ones poll."""

        def contender(turn: int) -> float:
            with _thawed(sides):
                return move(turn)

        for side in sides:
            side.freeze()
        self.contenders[name] = contender

    def add_nixl(self, mode: str, runs: bool = True) -> None:
        extra = {"num_threads": NIXL_THREADS, "block_runs": runs}
        self._add(
            mode if runs else mode + STRICT,
            lambda layout, role: Remote(
                Rig,
                self._model,
                layout,
                PAUSE_SECONDS,
                role=role,
                mode=mode,
                extra=extra,
            ),
        )

    def add_mooncake(self) -> None:
        start = functools.partial(
            Remote, mooncake.MooncakeRig, self._model, pause_seconds=PAUSE_SECONDS
        )
        self._add("Mooncake", start)

    def add_raw(self) -> None:
        """Both sides get as many agents as the decoder has workers."""
        tp, pp, _ = Layout.parse(self._layouts[1])
        size = cache_bytes(self._model, self._tokens) // (tp * pp)
        shape = tp * pp, len(self._model.pattern) // pp, size, NIXL_THREADS
        source, sink = (
            self._stack.enter_context(Remote(RawSide, *shape)) for _ in "ab"
        )
        source.connect(sink.describe())
        sink.connect(source.describe())
        source.fill(1)

        def move(operation: str, turn: int) -> float:
            sink.fill(0)
            seconds: float = (sink if operation == "READ" else source).move(operation)
            assert sink.holds(1)
            return seconds

        for operation in OPERATIONS.values():
            self._enter(operation, [source, sink], functools.partial(move, operation))

    def _request(self, name: str, pair: list[Remote], turn: int) -> float:
        producer, consumer = pair
        # The first round only warms up, and shakes hands.
        prompt, request = new_prompt(self._tokens if turn else 64), uuid.uuid4().hex
        # Memory is given back just before it is needed: a virtual machine is slow to
        # get back pages that have lain free.
        earlier, self._backed = self._backed or pair, pair

        def release(side: int) -> None:
            with _thawed([] if earlier is pair else [earlier[side]]):
                earlier[side].release()

        release(0)
        params = producer.prefill(prompt, request)
        release(1)
        seconds, polling = consumer.load(prompt, params, request)
        self.polling[name].append(polling)
        self.descriptors[name].append(sum(rig.settle() for rig in pair))
        return float(seconds)


def _compare(
    layouts: tuple[str, str], effort: Effort, with_mooncake: bool
) -> Iterator[Result]:
    merges = len({Layout.parse(layout).tp for layout in layouts}) == 1
    with contextlib.ExitStack() as stack:
        race = _Race(stack, layouts, effort)
        race.add_raw()
        for mode in OPERATIONS:
            race.add_nixl(mode)
            if merges:
                race.add_nixl(mode, runs=False)
        if with_mooncake:
            race.add_mooncake()
        times = interleave(race.contenders, effort.rounds(9))

    counts = {n: statistics.median(c[1:]) for n, c in race.descriptors.items()}
    for mode, operation in OPERATIONS.items():
        ours = f"{' to '.join(layouts)}, {mode}", "s", times[mode]
        raw = f"raw {operation}", times[operation]
        facts = {"decoder_cpu_seconds": statistics.median(race.polling[mode][1:])}
        yield Comparison("Transfer beside raw NIXL", *ours, *raw, None, 1.25, facts)
        if with_mooncake:
            peer = "Mooncake", times["Mooncake"]
            yield Comparison("Transfer beside Mooncake", *ours, *peer, at_most=1)
        if merges:
            yield Comparison(
                "Transfer with runs of blocks",
                *ours,
                "without",
                times[mode + STRICT],
                at_most=0.85,
                facts={"descriptors": counts[mode], "without": counts[mode + STRICT]},
            )


def run(effort: Effort) -> Iterator[Result]:
    with Remote(mooncake.Probe) as probe:
        if fault := probe.find_fault():
            yield Skipped("Transfer beside Mooncake", f"it does not load: {fault}")
    for layouts in effort.pick(PAIRS, PAIRS[:1]):
        yield from _compare(layouts, effort, not fault and layouts == PAIRS[0])
