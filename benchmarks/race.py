"""One long prompt's KV, moved in turn by NIXL's connectors, raw NIXL and Mooncake's."""

import contextlib
import functools
import statistics
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks import mooncake
from benchmarks.raw_nixl import RawSide
from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, Skipped, interleave
from benchmarks.rig import Rig
from testbed.layout import Layout
from testbed.sim.pair import new_prompt

OPERATIONS = {"pull": "READ", "push": "WRITE"}
# vLLM's default for pull is 4 for each worker. They spin, and there may be few cores.
NIXL_THREADS = 0
# The pace of an engine that is decoding. At vLLM's idle pace the two loops take a good
# part of two cores, which TCP needs.
PAUSE_SECONDS = 0.01
STRICT = ", strict eviction order"
_FIRST_TOKENS, _FIRST_SECONDS = 64, 15


class Course(NamedTuple):
    """What is moved.

    Attributes:
        name: What to call the model in results, if anything.
        aging: How many requests each pool serves first.
        options: For both rigs.
    """

    model: Any
    layers: int
    tokens: int
    layouts: tuple[str, str]
    name: str = ""
    aging: int = 0
    options: dict[str, Any] = {}


@contextlib.contextmanager
def _thawed(sides: list[Remote]) -> Iterator[None]:
    for side in sides:
        side.thaw()
    try:
        yield
    finally:
        for side in sides:
            side.freeze()


class _Race:
    """The contenders on one course. Each returns seconds."""

    def __init__(self, stack: contextlib.ExitStack, course: Course) -> None:
        self._stack, self._course = stack, course
        self._backed: list[Remote] = []
        self.contenders: dict[str, Callable[[int], float]] = {}
        self.descriptors: dict[str, list[int]] = defaultdict(list)
        self.polling: dict[str, list[float]] = defaultdict(list)
        self._bytes = 0

    def add(self, name: str, rig: type[Rig], **options: Any) -> None:
        """Raises `RuntimeError` if the pair cannot serve a first, short prompt."""
        course = self._course
        options |= course.options | {"pause_seconds": PAUSE_SECONDS}

        with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
            pair = [
                stack.enter_context(
                    Remote(rig, course.model, layout, role=role, **options)
                )
                for layout, role in zip(course.layouts, ("kv_producer", "kv_consumer"))
            ]
            if course.aging:
                roles = "prefill", "decode"
                list(
                    pool.map(
                        lambda side, role: side.age(role, course.aging), pair, roles
                    )
                )
            prompt, request = new_prompt(_FIRST_TOKENS), uuid.uuid4().hex
            params = pair[0].prefill(prompt, request)
            pair[1].load(prompt, params, request, _FIRST_SECONDS)
            for side in pair:
                side.settle()
            self._stack.push(stack.pop_all())
        self._enter(name, pair, functools.partial(self._request, name, pair))

    def _enter(self, name: str, sides: list[Remote], move: Callable[[], float]) -> None:
        """Its processes are frozen except in its turn, as even idle ones poll."""

        def contender(turn: int) -> float:
            with _thawed(sides):
                return move()

        for side in sides:
            side.freeze()
        self.contenders[name] = contender

    def add_raw(self) -> None:
        """Both sides get as many agents as the decoder has workers."""
        self.contenders["pull"](0)
        tp, pp, _ = Layout.parse(self._course.layouts[1])
        shape = tp * pp, self._bytes // (tp * pp), NIXL_THREADS
        source, sink = (
            self._stack.enter_context(Remote(RawSide, *shape)) for _ in "ab"
        )
        source.connect(sink.describe())
        sink.connect(source.describe())
        source.fill(1)

        def move(operation: str, count: int) -> float:
            sink.fill(0)
            mover = sink if operation == "READ" else source
            seconds: float = mover.move(operation, count)
            assert sink.holds(1)
            return seconds

        counts = {"": self._course.layers // pp}
        counts[", same pieces"] = self.descriptors["pull"][0] // (tp * pp)
        for operation in OPERATIONS.values():
            for suffix, count in counts.items():
                contender = functools.partial(move, operation, count)
                self._enter(f"raw {operation}{suffix}", [source, sink], contender)
            # The first move connects.
            self.contenders[f"raw {operation}"](0)

    def _request(self, name: str, pair: list[Remote]) -> float:
        producer, consumer = pair
        prompt, request = new_prompt(self._course.tokens), uuid.uuid4().hex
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
        pieces, size = map(sum, zip(*(rig.settle() for rig in pair)))
        self.descriptors[name].append(pieces)
        self._bytes = size or self._bytes
        return float(seconds)


def _compare(course: Course, rounds: int, with_mooncake: bool) -> Iterator[Result]:
    is_equal = len({Layout.parse(layout).tp for layout in course.layouts}) == 1
    title = " to ".join(course.layouts)
    title = f"{course.name}, {title}" if course.name else title
    with contextlib.ExitStack() as stack:
        race = _Race(stack, course)
        for mode in OPERATIONS:
            extra = {"num_threads": NIXL_THREADS}
            race.add(mode, Rig, mode=mode, extra=extra)
            if is_equal and course.aging:
                race.add(
                    mode + STRICT, Rig, mode=mode, extra=extra | {"block_runs": False}
                )
            try:
                if with_mooncake:
                    race.add(mooncake.CONNECTORS[mode], mooncake.MooncakeRig, mode=mode)
            except RuntimeError as error:
                cause = str(error).strip().splitlines()[-1]
                yield Skipped(f"Transfer beside Mooncake, {title}, {mode}", cause)
        race.add_raw()
        times = interleave(race.contenders, rounds, warm_up=0)

    counts = {n: statistics.median(c) for n, c in race.descriptors.items()}
    for mode, operation in OPERATIONS.items():
        ours = f"{title}, {mode}", "s", times[mode]
        facts = {
            "decoder_cpu_seconds": statistics.median(race.polling[mode]),
            "descriptors": counts[mode],
        }
        raw, limit = f"raw {operation}", 1.25 if is_equal or mode == "pull" else 1.6
        yield Comparison(
            "Transfer beside raw NIXL", *ours, raw, times[raw], None, limit, facts
        )
        measure, cut = (
            "Transfer beside raw NIXL in as many pieces",
            f"{raw}, same pieces",
        )
        yield Comparison(measure, *ours, raw, times[cut], at_most=1.25)
        if peer := times.get(mooncake.CONNECTORS[mode]):
            yield Comparison(
                "Transfer beside Mooncake", *ours, "Mooncake", peer, at_most=1
            )
        if mode + STRICT in times:
            yield Comparison(
                "Transfer with runs of blocks",
                *ours,
                "without",
                times[mode + STRICT],
                at_most=0.85,
                facts={"descriptors": counts[mode], "without": counts[mode + STRICT]},
            )


def run_courses(courses: list[Course], effort: Effort, rounds: int) -> Iterator[Result]:
    with Remote(mooncake.Probe) as probe:
        if fault := probe.find_fault():
            yield Skipped("Transfer beside Mooncake", f"it does not load: {fault}")
    for course in courses:
        yield from _compare(course, effort.rounds(rounds), not fault)
