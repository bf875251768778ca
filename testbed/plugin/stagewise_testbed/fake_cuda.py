"""A CPU runtime for vLLM's own device-to-host handler, whose copies behave as CUDA's.

As on a GPU, a copy has not happened when the call returns. It happens when its stream
is waited for, or polled for the second time.
"""

import ctypes
import functools

import numpy as np

from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


class _Work:
    """One batch of copies, and the work that must happen before it."""

    def __init__(self, before, batch=None, count=0):
        self.before, self.batch, self.count = before, batch, count

    def run(self):
        chain, work = [], self
        while work is not None:
            chain.append(work)
            work.before, work = None, work.before
        for work in reversed(chain):
            batch, work.batch = work.batch, None
            if batch is not None:
                columns = batch.dst_ptrs, batch.src_ptrs, batch.sizes
                for each in zip(*(c[: work.count].tolist() for c in columns)):
                    ctypes.memmove(*each)


class Stream(CopyStream):
    def __init__(self):
        self._work, self._polled = _Work(None), True

    def wait_for_compute(self):
        """The model's own stream is the CPU, which has finished."""

    def wait_for(self, previous):
        self._work = _Work(previous._work)

    def submit(self, batch, num_ops):
        self._work, self._polled = _Work(self._work, batch, num_ops), False

    def done(self):
        ready, self._polled = self._polled, True
        if ready:
            self.synchronize()
        return ready

    def synchronize(self):
        self._work.run()

    # The CPU cannot be told to wait later, so it waits now.
    make_compute_wait = abort = synchronize

    def elapsed_seconds(self):
        return 0.001


class Engine(CopyEngine):
    def __init__(self, device_to_cpu):
        self.device_to_cpu = device_to_cpu

    def new_stream(self):
        return Stream()

    def new_batch(self, num_ops):
        types = np.uint64, np.uint64, np.int64
        return CopyBatch(*(np.empty(num_ops, dtype) for dtype in types))


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        return Engine(device_to_cpu)


@functools.cache
def install():
    # The family tier runs under the CUDA platform, which has a runtime of its own.
    DeviceRuntimeFactory._registry.pop(current_platform._enum, None)
    DeviceRuntimeFactory.register(current_platform._enum, __name__, Runtime.__name__)
