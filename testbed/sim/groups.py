"""Stands in for the process groups, with threads for processes."""

import contextlib
import threading
from types import SimpleNamespace
from unittest.mock import patch

from vllm.config import vllm as config_module
from vllm.distributed import parallel_state

_current = threading.local()
# vLLM keeps a process's configuration in a global, so workers take turns. A test may
# step one engine from within another's call.
_turn = threading.RLock()


@contextlib.contextmanager
def _as_worker(config):
    with _turn, patch.object(config_module, "_current_vllm_config", config):
        yield


@contextlib.contextmanager
def _waiting():
    """Lets other workers run. The last one to end its turn leaves no configuration."""
    own, config_module._current_vllm_config = config_module._current_vllm_config, None
    _turn.release()
    try:
        yield
    finally:
        _turn.acquire()
        config_module._current_vllm_config = own


class _Group:
    """The TP, PP or PCP group of whichever worker this thread is acting for."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(getattr(_current, self._name), attribute)


class Pipeline:
    """One TP rank's workers across the stages."""

    def __init__(self, stages):
        self.barrier, self._value = threading.Barrier(stages, timeout=60), None

    def broadcast(self, value, is_source):
        if is_source:
            self._value = value
        with _waiting():
            self.barrier.wait()
            value = self._value
            self.barrier.wait()
        return value


def installed():
    """A context in which vLLM finds these groups."""
    alone = SimpleNamespace(rank_in_group=0, world_size=1)
    groups = {f"_{name.upper()}": _Group(name) for name in ("tp", "pp", "pcp")}
    return patch.multiple(parallel_state, _DCP=alone, **groups)


@contextlib.contextmanager
def acting_for(worker, pipeline):
    sizes = worker.vllm_config.parallel_config
    _current.tp = SimpleNamespace(
        rank_in_group=worker.rank, world_size=sizes.tensor_parallel_size
    )
    _current.pcp = SimpleNamespace(
        rank_in_group=worker.pcp_rank, world_size=sizes.prefill_context_parallel_size
    )
    _current.pp = SimpleNamespace(
        rank_in_group=worker.stage,
        world_size=sizes.pipeline_parallel_size,
        broadcast_object=lambda value, src: pipeline.broadcast(
            value, src == worker.stage
        ),
    )
    with _as_worker(worker.vllm_config):
        yield
