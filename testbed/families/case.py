"""A case of the family tier, and how to have one run. This needs no vLLM."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from testbed.setup import sandbox

GPUS = ("Hopper", "Blackwell")


class Case(NamedTuple):
    """Two engines of one family. With the store, `prefill` writes and `decode` reads.

    Attributes:
        prefill: A layout. In its partition, `*` stands for the remaining layers.
        mode: `pull`, `push` or `store`; `describe`, for how `prefill` names its KV;
            or `sizes`, for the bytes that `decode` keeps.
        settings: For both engines: a flag such as `--block-size=64`, a variable such
            as `VLLM_X=1`, or a connector's setting such as `check_input=false`.
            After `prefill:` or `decode:`, a setting is for that engine alone.
    """

    family: str
    prefill: str
    decode: str
    mode: str
    settings: tuple[str, ...] = ()


class Outcome(NamedTuple):
    """How a case ended.

    Attributes:
        kind: `works`; `missed` if the store had nothing for the reader; `start-up` or
            `request` for a refusal; `wrong` for wrong tokens; `unbuilt` if vLLM cannot
            build the model even for one GPU; or `broken`.
    """

    kind: str
    message: str = ""


class Runner:
    """A process that pretends to have one kind of GPU, and runs cases in turn."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def __call__(self, case: Case) -> Outcome:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(case), file=self._process.stdin, flush=True)
        return Outcome(*json.loads(self._process.stdout.readline()))


@contextmanager
def runner(gpu: str) -> Iterator[Runner]:
    """Start one, from inside the sandbox."""
    with subprocess.Popen(
        [sys.executable, "-m", "testbed.families.server", gpu],
        env=sandbox.with_triton(dict(os.environ)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Runner(process)
