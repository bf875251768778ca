"""Records the lines that this process executes, for `make coverage`."""

import atexit
import functools
import os
import threading
import time

# Engines end by SIGKILL, so they save as they go.
_SAVE_SECONDS = 1


@functools.cache
def _record(process: int) -> None:
    import coverage

    if inherited := coverage.Coverage.current():
        inherited.stop()
    folder = os.environ["STAGEWISE_COVERAGE"]
    recorder = coverage.Coverage(
        f"{folder}/lines", True, config_file=f"{folder}/config"
    )

    def save() -> None:
        while True:
            time.sleep(_SAVE_SECONDS)
            recorder.save()

    threading.Thread(target=save, daemon=True).start()
    recorder.start()
    atexit.register(recorder.save)


def start() -> None:
    """Called by vLLM in each of its processes, and by pytest."""
    if "STAGEWISE_COVERAGE" in os.environ:
        _record(os.getpid())


def pytest_configure() -> None:
    start()
