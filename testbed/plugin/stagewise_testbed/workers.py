"""Workers for `--worker-cls`."""

import json
import os
import socket
from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


class UnequalMemoryWorker(CPUWorker):
    """Each rank finds a tenth less memory than the one before, as GPUs may."""

    def determine_available_memory(self):
        memory = int(super().determine_available_memory() * 0.9**self.rank)
        print(f"Testbed memory: {memory}")
        return memory


class FailingWorker(CPUWorker):
    """A rank raises in its next step once `STAGEWISE_TESTBED_FAIL` has its file."""

    def execute_model(self, step):
        trigger = Path(os.environ["STAGEWISE_TESTBED_FAIL"], str(self.rank))
        if step.total_num_scheduled_tokens and trigger.exists():
            trigger.unlink()
            raise MemoryError("out of memory, as the test asked")
        return super().execute_model(step)


class StoreReportingWorker(CPUWorker):
    """Logs the store's variables as this worker sees them."""

    def init_device(self):
        values = {k: v for k, v in os.environ.items() if k.startswith("AIBRIX")}
        print(f"Testbed store on {socket.gethostname()}: {json.dumps(values)}")
        super().init_device()
