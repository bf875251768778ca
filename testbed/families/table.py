"""The support page's table of families: its cells, and how each is found."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from testbed.cache import CHECKOUT
from testbed.families.case import GPUS, Case, Outcome, runner
from testbed.families.shapes import FAMILIES

PAGE = CHECKOUT / "docs/support.md"
_PAIRS = [("2x2", "2x3"), ("2x2", "4x1"), ("4x2", "2x2")]
COLUMNS = [(*pair, mode) for mode in ("pull", "push") for pair in _PAIRS]
COLUMNS += [(*pair, "store") for pair in _PAIRS[:2]]
_TABLE = re.compile(r"^\| Family \|.*\n(\|.*\n)*", re.M)

# A cell is a case on a GPU.
Cell = tuple[Case, str]
# The table's letter for each cure, by the words in which a refusal gives it.
_CURES = {
    "B": r"Pass (--block-size=\d+) to both engines",
    "G": r"Pass (--disable-hybrid-kv-cache-manager) to both engines",
    "S": r"Use pipeline_parallel_size=1 on both sides()",
}


def _cured(case: Case, outcome: Outcome) -> tuple[str, Case] | None:
    """The case after a user has done as a refusal says."""
    for letter, words in _CURES.items():
        if match := re.search(words, outcome.message):
            if match[1]:
                return letter, case._replace(settings=(*case.settings, match[1]))
            prefill, decode = (re.sub("x.*", "x1", each) for each in case[1:3])
            return letter, case._replace(prefill=prefill, decode=decode)
    return None


def verdict(run: Callable[[Case], Outcome], case: Case) -> str:
    """`yes`, `miss`, or the letters of the cures after which the case works."""
    letters: list[str] = []
    while (outcome := run(case)).kind in ("start-up", "request"):
        cure = _cured(case, outcome)
        if cure is None or cure[0] in letters:
            break
        letters.append(cure[0])
        case = cure[1]
    if outcome.kind not in ("works", "missed"):
        return f"FAULT in {case}: {outcome}"
    return "miss" if outcome.kind == "missed" else "".join(letters) or "yes"


def cells() -> Iterator[Cell]:
    for family in FAMILIES:
        for column in COLUMNS:
            yield from ((Case(family, *column), gpu) for gpu in GPUS)


def measure(wanted: Iterable[Cell]) -> dict[Cell, str]:
    """Run the cells, with a process for each kind of GPU."""
    wanted = list(wanted)

    def on(gpu: str) -> dict[Cell, str]:
        with runner(gpu) as run:
            return {cell: verdict(run, cell[0]) for cell in wanted if cell[1] == gpu}

    with ThreadPoolExecutor() as pool:
        return {c: v for part in pool.map(on, GPUS) for c, v in part.items()}


def published() -> dict[Cell, str]:
    table, verdicts = _TABLE.search(PAGE.read_text()), {}
    assert table, f"{PAGE} has no table of families"
    for row in table[0].splitlines()[2:]:
        family, *texts = (text.strip() for text in row.strip("|").split("|"))
        for column, text in zip(COLUMNS, texts, strict=True):
            for gpu, each in zip(GPUS, text.split(" / ") * 2):
                verdicts[Case(family, *column), gpu] = each
    return verdicts


def publish(verdicts: dict[Cell, str]) -> None:
    titles = [f"{mode.title()}, {prefill} to {to}" for prefill, to, mode in COLUMNS]
    rows = [["Family", *titles]]
    for family in FAMILIES:
        by_gpu = ([verdicts[Case(family, *c), gpu] for gpu in GPUS] for c in COLUMNS)
        rows.append([family, *(" / ".join(dict.fromkeys(each)) for each in by_gpu)])
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|\n")
    PAGE.write_text(_TABLE.sub("".join(lines), PAGE.read_text()))
