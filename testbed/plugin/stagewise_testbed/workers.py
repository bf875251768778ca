"""Workers for `--worker-cls`."""

import json
import os
import socket

from vllm.v1.worker.cpu_worker import CPUWorker


class UnequalMemoryWorker(CPUWorker):
    """Each rank finds a tenth less memory than the one before, as GPUs may."""

    def determine_available_memory(self):
        memory = int(super().determine_available_memory() * 0.9**self.rank)
        print(f"Testbed memory: {memory}")
        return memory


class StoreReportingWorker(CPUWorker):
    """Logs the store's variables as this worker sees them."""

    def init_device(self):
        values = {k: v for k, v in os.environ.items() if k.startswith("AIBRIX")}
        print(f"Testbed store on {socket.gethostname()}: {json.dumps(values)}")
        super().init_device()
