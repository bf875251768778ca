"""Tables as plain text, the same in a terminal and in a log."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The rows in columns."""
    drawn = Table(*header, box=None, pad_edge=False)
    for row in rows:
        drawn.add_row(*map(str, row))
    output = io.StringIO()
    plain = {"markup": False, "emoji": False, "highlight": False}
    Console(file=output, width=100, color_system=None, **plain).print(drawn)  # type: ignore[arg-type]
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
