"""The engine's own modules for the store's formats, which need no vLLM."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from stagewise.series import default_home

_PACKAGE = "_stagewise_store_client"
_FOLDER = "overlay/vllm/distributed/kv_transfer/kv_connector/v1/aibrix/store_client"


@functools.cache
def module(name: str) -> Any:
    """One of them, by its name in `store_client`."""
    package = sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))
    package.__path__ = [str(default_home() / _FOLDER)]
    # The overlay is data here, so it gets no compiled files.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    finally:
        sys.dont_write_bytecode = before
