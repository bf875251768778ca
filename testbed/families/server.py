"""Answers each line of input, a `Case` in JSON, with its `Outcome`."""

import json
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import Connection

from testbed.families import absent_gpu
from testbed.families.case import Case, Outcome

_CASE_SECONDS = 300


def _try(case: Case, reply: Connection) -> None:
    from testbed.families import trial

    try:
        reply.send(trial.run(case))
    except Exception:
        reply.send(Outcome("broken", traceback.format_exc()))


def _in_a_fork(case: Case) -> Outcome:
    """A fork inherits the imports, and takes a refused engine's remains with it."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=_try, args=(case, theirs)
    )
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(_CASE_SECONDS) else Outcome("broken", "hung")
    except EOFError:
        return Outcome("broken", "crashed")
    finally:
        child.kill()
        child.join()


def main(gpu: str) -> None:
    # vLLM and NIXL log to standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["NIXL_LOG_LEVEL"] = "ERROR"
    absent_gpu.install(gpu)
    from testbed.families import model, trial

    trial.prepare()
    for line in sys.stdin:
        case = Case(*json.loads(line))
        try:
            model.model_of(case)
        except Exception as error:
            outcome = Outcome("unbuilt", repr(error))
        else:
            outcome = _in_a_fork(case)
        print(json.dumps(outcome), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
