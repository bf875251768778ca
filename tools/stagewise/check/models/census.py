"""What the census found for each architecture of the newest vLLM.

`make census` writes the file, and docs/models.md shows the same results.
"""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("census.csv")
WORKS, NO_STAGES, UNTRIED = "works", "no-stages", "untried"
ONE_TP, PULL_ONLY, UNSIZED = "one-tp", "pull-only", "unsized"


class Row(NamedTuple):
    """One architecture.

    Attributes:
        verdict: `WORKS`, `NO_STAGES` or `UNTRIED`.
        model_type: That of the language model that was tried. It is empty if only a
            checkpoint has the configuration class.
        limits: Any of `ONE_TP`, if both engines need the same TP size; `PULL_ONLY`; and
            `UNSIZED`, if `stagewise check` counts other bytes than vLLM's class.
    """

    architecture: str
    verdict: str
    model_type: str = ""
    limits: str = ""


@cache
def rows() -> dict[str, Row]:
    _, *lines = csv.reader(FILE.read_text().splitlines())
    return {line[0]: Row(*line) for line in lines}


def rows_of_type(model_type: str) -> list[Row]:
    """Those that were tried with such a language model."""
    return [row for row in rows().values() if row.model_type == model_type != ""]
