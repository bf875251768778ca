"""Every generating endpoint behind the real router, with either front end.

docs/apis.md lists the exceptions that are written down here.
"""

import contextlib

import pytest

from testbed import models
from testbed.engines import proxy
from testbed.engines.servers import Engine
from testbed.judges import api_matrix
from testbed.judges.api_matrix import CELLS, Matrix
from testbed.setup import provision

slow = pytest.mark.slow


def expected(cell, mode, front_end):
    """The kinds of fault that a cell has, and whether it receives its KV."""
    is_rust = front_end == "rust"
    if cell.endpoint == "batch" and is_rust:
        # That front end answers 501, which the router turns into 500.
        return {"answer"} if cell.variant != "client leaves" else set(), None
    if "refused" in cell.variant:
        # The Rust front end tells the engine of no refusal.
        return {"pinned"} if is_rust and mode == "pull" else set(), None
    if cell.variant == "embeddings":
        # Only the GPU model runner takes them, and only from the Python front end.
        return set(), None
    if cell.variant == "beam search":
        # The router adds `min_tokens`, which the Rust front end refuses here.
        return {"answer"} if is_rust else set(), False
    return set(), cell.variant != "prompt logprobs"


def engine(logs, front_end, args=(), **options):
    return Engine(
        models.with_tokenizer(models.generated("llama")),
        "1x1",
        logs,
        args=[*api_matrix.ENGINE_ARGS, *args],
        env={"VLLM_USE_RUST_FRONTEND": str(int(front_end == "rust"))},
        **options,
    )


def outcomes(single, logs, mode, front_end, cells=CELLS, **options):
    options |= {"mode": mode, "connector": api_matrix.CONNECTOR}
    with (
        engine(logs, front_end, role="kv_producer", **options) as producer,
        engine(logs, front_end, role="kv_consumer", **options) as decoder,
        proxy.router([producer.wait().url], [decoder.wait().url], logs) as url,
    ):
        matrix = Matrix(url, producer, decoder, single.wait())
        return {cell: matrix.run(cell) for cell in cells}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the matrix once for each set of arguments."""
    logs, singles, results = tmp_path_factory.mktemp("logs"), {}, {}
    with contextlib.ExitStack() as stack:

        def run(mode, front_end, tree=None, cells=CELLS):
            if front_end not in singles:
                single = engine(logs, front_end, role=None)
                singles[front_end] = stack.enter_context(single)
            if (key := (mode, front_end, tree, len(cells))) not in results:
                single = singles[front_end]
                results[key] = outcomes(single, logs, mode, front_end, cells, tree=tree)
            return results[key]

        yield run


def surprises(found, mode, front_end):
    return {
        str(cell): outcome
        for cell, outcome in found.items()
        if ({*outcome.faults}, outcome.received) != expected(cell, mode, front_end)
    }


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("mode", "front_end"),
    [
        ("push", "python"),
        pytest.param("pull", "python", marks=slow),
        pytest.param("push", "rust", marks=slow),
        pytest.param("pull", "rust", marks=slow),
    ],
)
def test_each_cell(run, mode, front_end):
    assert surprises(run(mode, front_end), mode, front_end) == {}


def is_better(one, other):
    """A pair whose pool is full of pinned blocks answers nothing, so pins no more."""
    if "answer" in one.faults.keys() - other.faults.keys():
        return False
    has_fewer = other.faults.keys() - one.faults.keys()
    return bool(has_fewer or (one.received and not other.received))


@slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("front_end", ["python", "rust"])
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_no_cell_is_worse_than_on_stock(run, mode, front_end):
    ours, stock = run(mode, front_end), run(mode, front_end, provision.stock_tree())
    better, worse = (
        {str(c): (one[c], other[c]) for c in CELLS if is_better(one[c], other[c])}
        for one, other in [(ours, stock), (stock, ours)]
    )
    print(f"Better than stock in {len(better)} of {len(CELLS)} cells: {[*better]}")
    assert better and not worse


@slow
@pytest.mark.timeout(1800)
def test_embeddings_on_the_gpu_runner(tmp_path):
    cells = [cell for cell in CELLS if cell.variant == "embeddings"]
    options = {"runner": "gpu", "args": ["--enable-prompt-embeds"]}
    with engine(tmp_path, "python", role=None, **options) as single:
        for mode in ("pull", "push"):
            found = outcomes(single, tmp_path, mode, "python", cells, **options)
            assert [*found.values()] == [({}, True)] * len(cells)
