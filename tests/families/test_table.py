"""The table of families in docs/support.md is what real model classes give."""

import pytest

from testbed.families import table
from testbed.families.case import GPUS, Case, runner
from testbed.families.shapes import FAMILIES


def sample():
    """Each family on each GPU, with each column coming up at least three times."""
    for row, family in enumerate(FAMILIES):
        for index, gpu in enumerate(GPUS):
            column = table.COLUMNS[(3 * row + 4 * index) % len(table.COLUMNS)]
            yield Case(family, *column), gpu


def test_the_table_has_every_family():
    assert table.published().keys() == set(table.cells())


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "cells", [sample, pytest.param(table.cells, marks=pytest.mark.slow)]
)
def test_the_table_is_true(cells):
    published = table.published()
    assert table.measure(cells()) == {cell: published[cell] for cell in cells()}


@pytest.mark.slow
def test_sparse_mla_that_chooses_another_backend_on_blackwell():
    case = Case("DeepSeek V3.2", "2x1", "8x1", "pull")
    with runner("Blackwell") as run:
        kind, message = run(case)
        assert kind == "request" and '"enforce_handshake_compat": false' in message
        cured = case._replace(settings=("enforce_handshake_compat=false",))
        assert run(cured).kind == "works"
