"""The support page's table of families: its cells, and how each is found."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from testbed.families.case import GPUS, Case, Outcome, runner
from testbed.families.shapes import FAMILIES, MTP
from testbed.setup.cache import CHECKOUT

PAGE = CHECKOUT / "docs/support.md"
_PAIRS = [("2x2", "2x3"), ("2x2", "4x2:2,*"), ("4x2", "2x2"), ("8x1", "1x3")]
_MTP = f"--speculative-config={json.dumps(MTP)}"
_DCP = "--decode-context-parallel-size"
# Each column's cases, without their family. All of them must end alike.
COLUMNS: dict[str, list[tuple[str, str, str, tuple[str, ...]]]] = {
    "Pull": [(*pair, "pull", ()) for pair in _PAIRS],
    "Push": [(*pair, "push", ()) for pair in _PAIRS],
    "FP8 KV": [("2x2", "4x1", "pull", ("--kv-cache-dtype=fp8",))],
    "MTP": [("2x2", "4x2", "push", (_MTP,)), ("4x2", "2x2", "pull", (_MTP,))],
    "MTP on prefill alone": [("4x2", "2x2", "pull", (f"prefill:{_MTP}",))],
    "DCP, pull": [("2x2", "4x2", "pull", (f"decode:{_DCP}=4",))],
    "DCP, push": [("4x2", "2x2", "push", (f"prefill:{_DCP}=2",))],
    "Store, one TP": [("2x2", "2x3", "store", ())],
    "Store, two TPs": [("2x2", "4x1", "store", ())],
}
UNTESTED = "untested"
_BY_GPU = "{} on Hopper, {} on Blackwell"
_WITH_DCP = ("Kimi K2", "DeepSeek V3.2", "GLM-5", "Kimi K3", "Kimi K3.1")
_TABLE = re.compile(r"^\| Family \|.*\n(\|.*\n)*", re.M)

# A trial is a case on a GPU.
Trial = tuple[Case, str]
_INTERLEAVE = r"Pass (--block-size=\d+) to both engines, and (--cp-kv\S+) to each"


def _cured(case: Case, outcome: Outcome) -> tuple[str, Case] | None:
    """A refusal's entry in the table, and the case after a user has done as it says."""
    if match := re.search(_INTERLEAVE, outcome.message):
        settings = (*case.settings, match[1], f"prefill:{match[2]}")
        return "needs flags", case._replace(settings=settings)
    if "Pass both engines the same --speculative-config" in outcome.message:
        return "needs MTP on both", case._replace(settings=(_MTP,))
    return None


def verdict(run: Callable[[Case], Outcome], case: Case) -> str:
    """`yes`, nothing, why the store misses, or the entry for a cure that works."""
    outcome, entry = run(case), ""
    if outcome.kind == "start-up" and "No valid attention backend" in outcome.message:
        return UNTESTED
    if outcome.kind == "request" and (cure := _cured(case, outcome)):
        entry, case = cure
        outcome = run(case)
    if outcome.kind not in ("works", "missed"):
        return f"FAULT in {case}: {outcome}"
    if outcome.kind == "missed":
        return outcome.message or "miss"
    return entry or "yes"


def cases(family: str, column: str) -> list[Case]:
    if (column.startswith("MTP") and not FAMILIES[family].has_mtp) or (
        column.startswith("DCP") and family not in _WITH_DCP
    ):
        return []
    return [Case(family, *each) for each in COLUMNS[column]]


def trials() -> Iterator[Trial]:
    for family in FAMILIES:
        for column in COLUMNS:
            yield from ((case, gpu) for case in cases(family, column) for gpu in GPUS)


def measure(wanted: Iterable[Trial]) -> dict[Trial, str]:
    """Run them, with a process for each kind of GPU."""
    wanted = list(wanted)

    def on(gpu: str) -> dict[Trial, str]:
        with runner(gpu) as run:
            return {each: verdict(run, each[0]) for each in wanted if each[1] == gpu}

    with ThreadPoolExecutor() as pool:
        return {c: v for part in pool.map(on, GPUS) for c, v in part.items()}


def published() -> dict[Trial, str]:
    table, verdicts = _TABLE.search(PAGE.read_text()), {}
    assert table, f"{PAGE} has no table of families"
    for row in table[0].splitlines()[2:]:
        family, *texts = (text.strip() for text in row.strip("|").split("|"))
        for column, text in zip(COLUMNS, texts, strict=True):
            assert text == UNTESTED or cases(family, column), f"{family} lacks {column}"
            match = re.fullmatch(_BY_GPU.format("(.*)", "(.*)"), text)
            for gpu, each in zip(GPUS, match.groups() if match else (text, text)):
                verdicts |= {(case, gpu): each for case in cases(family, column)}
    return verdicts


def _cell(verdicts: dict[Trial, str], cell: list[Case]) -> str:
    by_gpu = ({verdicts[case, gpu] for case in cell} or {UNTESTED} for gpu in GPUS)
    (hopper,), (blackwell,) = by_gpu
    return hopper if hopper == blackwell else _BY_GPU.format(hopper, blackwell)


def publish(verdicts: dict[Trial, str]) -> None:
    rows = [["Family", *COLUMNS]]
    for family in FAMILIES:
        rows.append([family, *(_cell(verdicts, cases(family, c)) for c in COLUMNS)])
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|\n")
    PAGE.write_text(_TABLE.sub("".join(lines), PAGE.read_text()))
