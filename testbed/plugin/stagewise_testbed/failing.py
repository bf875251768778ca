"""Makes a worker fail when a test says so."""

import os
from pathlib import Path
from typing import Any


class FailsOnRequest:
    """A rank raises in its next step once `STAGEWISE_TESTBED_FAIL` has its file."""

    rank: int

    def execute_model(self, step: Any) -> Any:
        trigger = Path(os.environ["STAGEWISE_TESTBED_FAIL"], str(self.rank))
        if step.total_num_scheduled_tokens and trigger.exists():
            trigger.unlink()
            raise MemoryError("out of memory, as the test asked")
        return super().execute_model(step)  # type: ignore[misc]
