"""An object in a process of its own, so that it has its own interpreter lock."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from testbed.engines.servers import kill_tree

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.rig", "testbed.sim.warm"])
_ANSWER_SECONDS = 600


def preload(module: str) -> None:
    """Have each process start from this module instead. Call it before the first."""
    _CONTEXT.set_forkserver_preload([module])


def _serve(pipe: Connection, make: Callable[..., Any]) -> None:
    target = None
    while True:
        while (
            target and target.runs_by_itself() and not pipe.poll(target.pause_seconds)
        ):
            target.step()
        name, args, options = pipe.recv()
        try:
            if target is None:
                target = make(*args, **options)
                pipe.send((None, None))
            else:
                pipe.send((getattr(target, name)(*args, **options), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class Remote:
    """Forwards method calls. Between them the object steps while it is busy."""

    def __init__(self, make: Callable[..., Any], *args: Any, **options: Any) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_serve, args=(theirs, make), daemon=True)
        process.start()
        theirs.close()
        assert process.pid
        self._process, self.pid = process, process.pid
        try:
            self.construct(*args, **options)
        except BaseException:
            self.__exit__()
            raise

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            self._pipe.send((name, args, options))
            if not self._pipe.poll(_ANSWER_SECONDS):
                raise TimeoutError(f"{name} took more than {_ANSWER_SECONDS} s")
            value, error = self._pipe.recv()
            if error:
                raise RuntimeError(f"{name} failed in process {self.pid}:\n{error}")
            return value

        return call

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        kill_tree(self.pid)
        self._process.join()
