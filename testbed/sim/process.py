"""A simulated engine in a process of its own, which a test can freeze or kill."""

import contextlib
import multiprocessing
import os
import signal

import psutil

from testbed.engines.servers import wait_until
from testbed.sim.engine import Reply, SimEngine

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "testbed.sim.warm"])


def _serve(pipe, model, layout, options):
    engine = SimEngine(model, layout, **options)
    replies, used = {}, None
    while True:
        if pipe.poll(0.001):
            key, args = pipe.recv()
            replies[key] = engine.submit(*args)
        engine.step()
        done = {k: replies.pop(k) for k in [*replies] if replies[k].finish_reason}
        if done or used != engine.used_blocks:
            used = engine.used_blocks
            pipe.send((done, used))


class SimProcess:
    """It runs by itself; `step` only collects its news."""

    def __init__(self, model, layout, **options):
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(
            target=_serve, args=(theirs, model, layout, options), daemon=True
        )
        self._process.start()
        theirs.close()
        self._replies = []
        _, self.used_blocks = self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def submit(self, prompt, *args):
        self._replies.append(Reply("", prompt))
        self._pipe.send((len(self._replies) - 1, (prompt, *args)))
        return self._replies[-1]

    def step(self):
        with contextlib.suppress(EOFError, ConnectionError):
            while self._pipe.poll():
                done, self.used_blocks = self._pipe.recv()
                for key, reply in done.items():
                    vars(self._replies[key]).update(vars(reply))

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        # Its other threads run on until one of them has taken the signal.
        status = psutil.Process(self._process.pid).status
        wait_until(lambda: status() == psutil.STATUS_STOPPED, "a freeze")

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()
