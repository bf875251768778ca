"""The modules of earlier releases can be imported as they were."""

import importlib

import pytest

RELEASED = """
    applier apply_command check_command cli diff display edit_command errors
    export_command git names plan rebase rebase_command record sdist series transaction
    tree upstream verify_command workbench
"""


@pytest.mark.parametrize("name", RELEASED.split())
def test_it_is_the_module_itself_and_no_copy(name):
    module = importlib.import_module(f"stagewise.{name}")
    assert module is importlib.import_module(module.__spec__.name)
    assert module.__file__ and getattr(__import__("stagewise"), name) is module


def test_a_name_that_never_was():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("stagewise.nothing")
