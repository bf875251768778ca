"""Writes the census as docs/models.md, and as the list that `stagewise check` reads."""

import json
import re
from collections import Counter
from collections.abc import Mapping

from stagewise.check.models import census
from stagewise.check.models.model import model_of
from stagewise.check.models.model_config import language_model
from stagewise.errors import StagewiseError
from testbed.families.case import Outcome
from testbed.families.needs import STAND_INS
from testbed.setup import provision
from testbed.setup.cache import CHECKOUT, VLLM_VERSION

# By trial. An architecture without stages has no result.
Result = dict[str, Outcome]
PAGE = CHECKOUT / "docs/models.md"
# The messages of a trial that worked after a cure.
ONE_TP, SOME_PARTITIONS = "one TP size", "some partitions"

# An architecture's verdict is that of the first of these that one of its trials has.
_VERDICTS = {
    "wrong": "wrong",
    "broken": "broken",
    "unbuilt": "could not be built",
    "start-up": "refused",
    "request": "refused",
    "works": "works",
}
_GENERATED = re.compile(r"(<!-- make census -->\n).*", re.S)
# Why one could not be built, by a part of the error.
_WHY_UNBUILT = {
    "only a checkpoint has": "Only a checkpoint has its configuration class.",
    "Can't load|tokenizer|processor_config": "It needs a processor or a tokenizer.",
    "failed to be inspected": "It needs a package that the tests lack.",
    "not supported by backend|FlashInfer|unexpected keyword": (
        "It needs another attention backend than the default."
    ),
    "": "The defaults of its configuration class do not describe a whole model.",
}
# That of the trial `sizes`.
_TP = 2


def verdict(result: Result) -> str:
    kinds = {outcome.kind for outcome in result.values()}
    return next(_VERDICTS[kind] for kind in _VERDICTS if kind in kinds)


def _is_sized(name: str, measured: dict[str, dict[str, object]]) -> bool:
    """Whether `stagewise check` counts each layer's bytes as vLLM's class does."""
    try:
        model = model_of(language_model(name, measured["config"]))
        caches = {str(i): model.caches(i) for i in range(len(model.layers))}
    except StagewiseError:
        return False
    return measured.get("layers") == {
        layer: sum(cache.bytes_per_token(_TP, 2) for cache in each)
        for layer, each in caches.items()
        if each
    }


def row(name: str, result: Result | None) -> census.Row:
    if result and result["pull"].kind == "unbuilt":
        return census.Row(name, census.UNTRIED)
    if not result or result["pull"].kind != "works":
        return census.Row(name, census.NO_STAGES)
    measured = json.loads(result["sizes"].message)
    limits = {
        census.ONE_TP: result["pull"].message == ONE_TP,
        census.PULL_ONLY: result["push"].kind != "works",
        census.UNSIZED: not _is_sized(name, measured),
    }
    return census.Row(
        name,
        census.WORKS,
        "" if name in STAND_INS else measured["config"]["model_type"],
        " ".join(limit for limit in limits if limits[limit]),
    )


def _common_names() -> dict[str, str]:
    """What vLLM's list of models calls each architecture."""
    text = (provision.source() / "docs/models/supported_models.md").read_text()
    names = {}
    for first, second in re.findall(r"(?m)^\| (`.*?) \| (.*?) \|", text):
        plain = re.sub(r"<sup>.*?</sup>|\]\(.*?\)|[\[`]", "", second).strip()
        names |= dict.fromkeys(re.findall(r"`(\w+)`", first), plain) | names
    return names


def _cells(result: Result) -> list[str]:
    def cell(outcome: Outcome) -> str:
        if outcome.kind != "works":
            return "no hit" if outcome.kind == "missed" else "refused"
        # A partition that is refused in one mode is refused in all.
        messages = {each.message for each in result.values()}
        return (
            SOME_PARTITIONS if SOME_PARTITIONS in messages else outcome.message or "yes"
        )

    store = cell(result["store"])
    if again := result.get("store with one TP"):
        store = ONE_TP if again.kind == "works" else cell(again)
    return [cell(result["pull"]), cell(result["push"]), store]


def _why_unbuilt(result: Result) -> str:
    message = result["pull"].message
    return next(why for part, why in _WHY_UNBUILT.items() if re.search(part, message))


def _tables(results: Mapping[str, Result | None]) -> str:
    common = _common_names()
    tried = {name: result for name, result in results.items() if result}
    unbuilt = {n: r for n, r in tried.items() if r["pull"].kind == "unbuilt"}
    counts = Counter(map(verdict, tried.values()))

    def line(name: str, *cells: str) -> str:
        return f"| {' | '.join([f'`{name}`', common.get(name, ''), *cells])} |"

    summary = (
        f"vLLM {VLLM_VERSION} has {len(results)} architectures that generate text, and "
        f"{len(tried)} of them may have pipeline stages. Of those, {counts['works']} "
        f"work,\n{counts['refused']} are refused in some mode, and {len(unbuilt)} "
        "could not be built."
    )
    lines = [
        summary,
        *("", "## Tried", ""),
        "| Architecture | Models | Pull | Push | Store |",
        "|---|---|---|---|---|",
        *(line(n, *_cells(r)) for n, r in tried.items() if n not in unbuilt),
        *("", "## Could not be built", ""),
        "| Architecture | Models | Why |",
        "|---|---|---|",
        *(line(name, _why_unbuilt(result)) for name, result in unbuilt.items()),
        *("", "## Without stages", ""),
        "| Architecture | Models |",
        "|---|---|",
        *(line(name) for name in results if name not in tried),
    ]
    return "\n".join(["", *lines, ""])


def publish(results: Mapping[str, Result | None]) -> None:
    rows = [census.Row._fields, *(row(*each) for each in results.items())]
    census.FILE.write_text("".join(f"{','.join(each)}\n" for each in rows))
    tables = _tables(results)
    PAGE.write_text(_GENERATED.sub(lambda match: match[1] + tables, PAGE.read_text()))
