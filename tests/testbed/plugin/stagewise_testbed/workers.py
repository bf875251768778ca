"""Workers for `--worker-cls`."""

from vllm.v1.worker.cpu_worker import CPUWorker


class UnequalMemoryWorker(CPUWorker):
    """Each rank finds a tenth less memory than the one before, as GPUs may."""

    def determine_available_memory(self):
        memory = int(super().determine_available_memory() * 0.9**self.rank)
        print(f"Testbed memory: {memory}")
        return memory
