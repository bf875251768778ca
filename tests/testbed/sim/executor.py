"""An executor whose workers all live in this process."""

import copy
import itertools
import pickle
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.testbed.sim import model as toy
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu import kv_connector as runner_hooks
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase


@dataclass
class _Sequence:
    tokens: list
    block_ids: list
    corrupt: bool = False


class Worker:
    """One rank. Its methods are the calls that the engine core makes at start-up.

    Attributes:
        lagging: While set, the worker falls behind: it puts off its connector work.
    """

    get_supported_kv_cache_layouts = WorkerBase.get_supported_kv_cache_layouts
    set_kv_cache_layout = WorkerBase.set_kv_cache_layout

    def __init__(self, config, model, stage, rank):
        self.stage, self.rank, self.lagging = stage, rank, False
        self._backlog = []
        sizes = config.parallel_config
        self.index = stage * sizes.tensor_parallel_size + rank
        span = get_pp_indices(len(model.pattern), stage, sizes.pipeline_parallel_size)
        self.layers = model.layers(range(*span), rank, sizes.tensor_parallel_size)
        self.vllm_config = copy.copy(config)
        self.vllm_config.compilation_config = copy.copy(config.compilation_config)
        self.vllm_config.compilation_config.static_forward_context = self.layers
        self.connector = None

    def get_kv_cache_layer_configs(self):
        return {
            name: layer.get_kv_cache_config(self.vllm_config)
            for name, layer in self.layers.items()
        }

    def determine_available_memory(self):
        return 1 << 30

    def initialize_from_config(self, kv_cache_configs):
        config = self.vllm_config
        self.kv_cache_config = kv_cache_configs[self.index]
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(
            self.kv_cache_config, torch.device("cpu"), layout
        )
        with self._as_this_rank():
            self.connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, self.kv_cache_config
            )
        with patch.object(
            runner_hooks, "get_kv_transfer_group", lambda: self.connector
        ):
            self._hooks = runner_hooks.ActiveKVConnector(config, self.caches)

    def _as_this_rank(self):
        sizes = self.vllm_config.parallel_config
        tp = SimpleNamespace(
            rank_in_group=self.rank, world_size=sizes.tensor_parallel_size
        )
        return patch.object(parallel_state, "_TP", tp)

    def get_kv_connector_handshake_metadata(self):
        return {(self.stage, self.rank): self.connector.get_handshake_metadata()}

    def forward(self, sequence, hashes, computed):
        """Run this rank's layers. Returns whether all the KV they read was right."""
        groups = zip(self.kv_cache_config.kv_cache_groups, sequence.block_ids)
        results = [
            self.layers[name].forward(self.caches[name], ids, hashes, computed)
            for group, ids in groups
            for name in group.layer_names
        ]
        return all(results)

    def connector_step(self, pickled_step):
        """The connector's outputs for this step and any that were put off."""
        self._backlog.append(pickled_step)
        steps = [] if self.lagging else self._backlog
        outputs = [self._hooks.no_forward(pickle.loads(step)) for step in steps]
        steps.clear()
        return outputs

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()
            # Closes the agent's sockets now, whoever still refers to the worker.
            self.connector.connector_worker.nixl_wrapper = None


class SimExecutor(Executor):
    """Runs each step at once; the engine core still takes its output in turn.

    Attributes:
        first_computed: By request, the first position that this engine computed.
    """

    supports_pp = True

    def __init__(self, vllm_config, model):
        self.model = model
        super().__init__(vllm_config)

    def _init_executor(self):
        sizes = self.parallel_config
        ranks = itertools.product(
            range(sizes.pipeline_parallel_size), range(sizes.tensor_parallel_size)
        )
        self.workers = [Worker(self.vllm_config, self.model, *rank) for rank in ranks]
        self.first_computed = {}
        self._sequences = {}

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
        if method in ("compile_or_warm_up_model", "notify_kv_cache_ready"):
            return []
        return [getattr(w, method)(*args, **kwargs or {}) for w in self.workers]

    def check_health(self):
        pass

    def execute_model(self, scheduler_output, non_block=False):
        sampled = self._run_model(scheduler_output)
        output = ModelRunnerOutput(
            req_ids=[*sampled], sampled_token_ids=[*sampled.values()]
        )
        step = pickle.dumps(scheduler_output)
        outputs = [
            out for worker in self.workers for out in worker.connector_step(step)
        ]
        self._result = Future()
        self._result.set_result(self.kv_output_aggregator.aggregate([output, *outputs]))
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output, non_block=False):
        return self._result if non_block else self._result.result()

    def _run_model(self, step):
        computed = {}
        for new in step.scheduled_new_reqs:
            block_ids = [list(ids) for ids in new.block_ids]
            self._sequences[new.req_id] = _Sequence([*new.prefill_token_ids], block_ids)
            computed[new.req_id] = new.num_computed_tokens
        running = step.scheduled_cached_reqs
        for req_id, new_ids in zip(running.req_ids, running.new_block_ids):
            for ids, more in zip(self._sequences[req_id].block_ids, new_ids or ()):
                ids += more
        computed |= zip(running.req_ids, running.num_computed_tokens)
        return {
            req_id: self._advance(req_id, computed[req_id], count)
            for req_id, count in step.num_scheduled_tokens.items()
        }

    def _advance(self, req_id, computed, count):
        self.first_computed.setdefault(req_id, computed)
        sequence = self._sequences[req_id]
        hashes = toy.prefix_hashes(sequence.tokens[: computed + count])
        for worker in self.workers:
            sequence.corrupt |= not worker.forward(sequence, hashes, computed)
        if computed + count < len(sequence.tokens):
            return []
        token = toy.WRONG_TOKEN if sequence.corrupt else toy.next_token(sequence.tokens)
        sequence.tokens.append(token)
        return [token]
