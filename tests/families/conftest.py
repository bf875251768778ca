import pytest

from testbed.families.case import runner


@pytest.fixture(scope="module")
def on_hopper():
    with runner("Hopper") as run:
        yield run
