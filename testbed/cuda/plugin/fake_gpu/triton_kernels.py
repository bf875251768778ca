"""Runs Triton's kernels in its interpreter, in stream order."""

import inspect
import threading
from typing import Any

from triton.runtime.interpreter import GridExecutor

from fake_gpu.launching import kernel

_interpret = GridExecutor.__call__
# The interpreter keeps its state in globals.
_one_at_a_time = threading.Lock()


@kernel
def _run(executor: GridExecutor, /, *args: Any, **kwargs: Any) -> None:
    with _one_at_a_time:
        _interpret(executor, *args, **kwargs)


def _launch(executor: GridExecutor, /, *args: Any, **kwargs: Any) -> None:
    if callable(executor.grid):
        own = {name: kwargs[name] for name in executor.arg_names if name in kwargs}
        executor.grid = executor.grid(inspect.getcallargs(executor.fn, *args, **own))
    _run(executor, *args, **kwargs)


def install() -> None:
    GridExecutor.__call__ = _launch
    # It would copy each tensor's whole storage to the host, and back.
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
