"""KV capacity beside stock's, what a cache group costs, and how long planning takes."""

import random
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.results import Comparison, Effort, Result
from testbed.sim.engine import SimEngine
from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from testbed.sim.planner import Planner
from vllm.distributed.utils import get_pp_indices
from vllm.v1.core.pp_group_search import MAX_GROUPS
from vllm.v1.outputs import ModelRunnerOutput

MEMORY = 40 << 30
CONTEXT = 32768


class Shape(NamedTuple):
    """A model's KV cache. Its pattern of layers repeats."""

    name: str
    pattern: str
    layers: int
    bytes_per_token: int
    window: int = 0
    block_size: int = 16


SHAPES = [
    Shape("Gemma 2 9B", "SF", 42, 8192, window=4096),
    Shape("Gemma 3 27B", "SSSSSF", 62, 8192, window=1024),
    Shape("gpt-oss 20B", "SF", 24, 2048, window=128),
    Shape("Llama 4 Scout", "CCCF", 48, 4096, window=8192),
    Shape("Qwen3-Next 80B", "GGGF", 48, 2048, block_size=544),
    Shape("Jamba Mini", "MMMMFMMM", 32, 4096, block_size=80),
    Shape("Granite 4 H Small", "MMMMMFMMMM", 40, 4096, block_size=528),
]


def partitions(layers: int) -> Iterator[tuple[str, list[int]]]:
    for pp in (2, 4, 8):
        spans = (get_pp_indices(layers, stage, pp) for stage in range(pp))
        sizes = [end - start for start, end in spans]
        yield f"PP{pp}", sizes
        if pp == 4:
            yield "PP4 uneven", [sizes[0] + 1, *sizes[1:-1], sizes[-1] - 1]


class Plan(NamedTuple):
    """A model on some stages. Capacities are in tokens.

    Attributes:
        groups: How many stock has, and how many we choose.
        best: The most in steady decode, with no less than stock's reported capacity.
        uncapped: The same, with any number of groups.
    """

    model: str
    stages: str
    groups: list[int]
    stock: Any
    ours: Any
    best: int
    uncapped: int


def plans(shapes: list[Shape]) -> Iterator[Plan]:
    for shape in shapes:
        model = Model((shape.pattern * 64)[: shape.layers], window=shape.window)
        pages = MEMORY // (shape.bytes_per_token * shape.block_size)
        for name, sizes in partitions(shape.layers):
            plan = Planner(
                model, sizes, [pages] * len(sizes), CONTEXT, shape.block_size
            )
            groups = plan.stock_groups(), plan.chosen_groups()
            stock, ours = map(plan.capacity, groups)
            rivals = [(len(g), plan.capacity(g)) for g in plan.all_groupings(128)]
            fair = [(n, c.decode) for n, c in rivals if c.reported >= stock.reported]
            best = max([stock.decode, *(t for n, t in fair if n <= MAX_GROUPS)])
            uncapped = max(tokens for _, tokens in fair)
            counts = [len(each) for each in groups]
            yield Plan(shape.name, name, counts, stock, ours, best, uncapped)


def capacity_table() -> Table:
    table = Table(
        *("Model", "Stages", "Groups", "Stock reports", "Gain"),
        *("Stock in decode", "Gain", "Best gain", "With no cap"),
        title=f"Tokens in {MEMORY >> 30} GiB per stage, at a context of {CONTEXT}",
        box=box.MARKDOWN,
    )
    for model, stages, groups, stock, ours, *bests in plans(SHAPES):
        table.add_row(
            *(model, stages, " > ".join(map(str, groups))),
            *(f"{stock.reported:,}", f"{ours.reported / stock.reported - 1:+.0%}"),
            f"{stock.decode:,}",
            *(f"{tokens / stock.decode - 1:+.0%}" for tokens in (ours.decode, *bests)),
        )
    return table


def run(effort: Effort) -> Iterator[Result]:
    """The worst and the best of all models and stages. Nothing is timed."""
    found = list(plans(effort.pick(SHAPES, SHAPES[-2:-1])))
    reported = [(p, p.ours.reported, p.stock.reported) for p in found]
    decode = [(p, p.ours.decode, p.stock.decode) for p in found]
    optimum = [(p, p.ours.decode, p.best) for p in found]
    for measure, choose, rows, beside, least in [
        ("reported, worst case", min, reported, "stock", 1.0),
        ("in decode, worst case", min, decode, "stock", 1.0),
        ("in decode, best case", max, decode, "stock", 1.0),
        ("in decode, worst case", min, optimum, "optimum", 0.98),
    ]:
        plan, ours, theirs = choose(rows, key=lambda row: row[1] / row[2])
        case = f"{plan.model}, {plan.stages}"
        yield Comparison(
            f"KV capacity {measure}", case, "tokens", [ours], beside, [theirs], least
        )


def step_milliseconds(groups: int, requests: int) -> float:
    """The scheduler's median time for a decode step."""
    model = Model("S" * (groups - 1) + "F", kv_heads=1)
    sizes = {"blocks": 8 * groups * requests, "max_num_batched_tokens": 1 << 14}
    with SimEngine(model, "1x1", role=None, max_num_seqs=requests, **sizes) as engine:
        for _ in range(requests):
            engine.submit(new_prompt(random.randint(64, 128)), max_tokens=300)
        times = []
        for _ in range(100):
            start = time.perf_counter()
            step = engine.scheduler.schedule()
            ids = [*step.num_scheduled_tokens]
            output = ModelRunnerOutput(ids, [[1] for _ in ids])
            engine.scheduler.update_from_output(step, output)
            times.append(time.perf_counter() - start)
        assert len(ids) == requests and len({*engine.groups.values()}) == groups
    return 1000 * statistics.median(times)


def step_table() -> Table:
    title = "Scheduler time per decode step"
    table = Table(
        "Groups", "64 requests", "256 requests", title=title, box=box.MARKDOWN
    )
    for groups in (1, 2, 4, 8, 12, 16, 24, 32):
        times = (step_milliseconds(groups, requests) for requests in (64, 256))
        table.add_row(str(groups), *(f"{each:.1f} ms" for each in times))
    return table


def planning_seconds() -> float:
    """The slowest of 20 random models with 128 layers of three kinds on 16 stages."""
    times = []
    for _ in range(20):
        model = Model("".join(random.choices("MMSSF", k=128)))
        pages = [random.randint(200_000, 400_000) for _ in range(16)]
        plan = Planner(model, [8] * 16, pages, CONTEXT)
        start = time.perf_counter()
        plan.capacity(plan.chosen_groups())
        times.append(time.perf_counter() - start)
    return max(times)


def main() -> None:
    random.seed(0)
    console = Console(width=140)
    console.print(capacity_table(), step_table())
    console.print(f"Planning 128 layers over 16 stages: {planning_seconds():.3f} s")


if __name__ == "__main__":
    main()
