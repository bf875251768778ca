"""One rank of a simulated engine."""

import copy
import functools
import pickle
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file

from testbed.setup.cache import ON_0_35
from testbed.sim.layers import Context
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.worker import worker_base
from vllm.v1.worker.gpu import kv_connector as runner_hooks
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase


def _copy_blocks(sources, destinations, source_ids, destination_ids, direction):
    """Stands in for the CUDA copy between a device and its host buffer."""
    for name, source in sources.items():
        destinations[name][destination_ids] = source[source_ids]


def _zeros(size):
    """Unlike torch's, these take memory only once they are written to."""
    return torch.from_numpy(np.zeros(size, np.int8))


class Worker:
    """Its public methods are the calls that the engine core and executor make.

    Attributes:
        place: Its number within its stage. Without PCP, that is its TP `rank`.
        lagging: While set, the worker falls behind: it puts off its connector work.
        replay_start: That of the request that it is computing.
    """

    replay_start = 0

    get_supported_kv_cache_layouts = WorkerBase.get_supported_kv_cache_layouts
    set_kv_cache_layout = WorkerBase.set_kv_cache_layout

    def __init__(self, config, model, memory, stage, place):
        self.model, self.memory, self.stage, self.place = model, memory, stage, place
        sizes = config.parallel_config
        tp, pcp = sizes.tensor_parallel_size, sizes.prefill_context_parallel_size
        self.pcp_rank, self.rank = divmod(place, tp)
        self.lagging, self._backlog, self.connector = False, [], None
        self.index = stage * pcp * tp + place
        self.vllm_config = own = copy.copy(config)
        own.cache_config = copy.copy(config.cache_config)
        own.parallel_config = copy.copy(config.parallel_config)
        own.parallel_config.rank = self.index
        own.compilation_config = copy.copy(config.compilation_config)
        own.compilation_config.static_forward_context = self.layers = {}
        # As in vLLM's own workers, where the patch that adds it is applied.
        self.checkpoint = None
        is_needed = getattr(worker_base, "is_identity_needed", None)
        if self.index == 0 and is_needed and is_needed(own):
            self.checkpoint = worker_base.read_checkpoint(own)
        self.load_model()

    @functools.cached_property
    def weights(self):
        """The simulated layers use none, but the engine looks whether they change."""
        return torch.nn.ParameterList([torch.ones(300, 300), torch.ones(7)])

    def get_model(self):
        return self.weights

    def reload_weights(self, weights_iterator=None, weights_path=None):
        """The new weights are the sum of a checkpoint's."""
        config = self.vllm_config.model_config
        config.model = weights_path or config.model
        tensors = (
            weights_iterator or load_file(f"{config.model}/model.safetensors").items()
        )
        self.weights[0].data.fill_(sum(tensor.sum().item() for _, tensor in tensors))

    def update_weights(self, by):
        self.weights[0].data[150] += by

    def load_model(self):
        """Put this rank's layers into `self.layers`."""
        sizes = self.vllm_config.parallel_config
        tp, pp = sizes.tensor_parallel_size, sizes.pipeline_parallel_size
        span = range(*get_pp_indices(len(self.model.pattern), self.stage, pp))
        self.layers |= self.model.layers(span, self.stage == pp - 1, self.rank, tp)

    def get_kv_cache_layer_configs(self):
        return {
            name: layer.get_kv_cache_config(self.vllm_config)
            for name, layer in self.layers.items()
        }

    def set_mamba_block_size(self, size):
        self.vllm_config.cache_config.mamba_block_size = size

    def determine_available_memory(self):
        return self.memory

    def kernel_block_sizes(self):
        return [
            group.block_size
            if issubclass(group.manager_cls, MambaManager)
            else self.model.kernel_block or group.block_size
            for group in self.kv_cache_config.kv_cache_groups
        ]

    def initialize_from_config(self, kv_cache_configs):
        self.kv_cache_config = config = kv_cache_configs[self.index]
        layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(
            config, torch.device("cpu"), layout, self.kernel_block_sizes(), _zeros
        )
        if self.vllm_config.kv_transfer_config:
            self.connector = KVConnectorFactory.create_connector(
                self.vllm_config, KVConnectorRole.WORKER, config
            )

    def compile_or_warm_up_model(self):
        """Nothing to warm up, but by now the workers run one at a time again."""
        if self.connector:
            with patch.multiple(
                runner_hooks,
                get_kv_transfer_group=lambda: self.connector,
                copy_kv_blocks=_copy_blocks,
            ):
                args = self.kv_cache_config, self.caches, None
                self._hooks = runner_hooks.ActiveKVConnector(
                    self.vllm_config, *([self.caches] if ON_0_35 else args)
                )

    def update_max_model_len(self, length):
        self.vllm_config.model_config.max_model_len = length

    def notify_kv_cache_ready(self):
        pass

    def reset_encoder_cache(self):
        pass

    def add_lora(self, _):
        return True

    remove_lora = add_lora

    def get_kv_connector_handshake_metadata(self):
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(self.stage, self.place): metadata}

    def discard_kv_caches(self):
        self.connector.unregister_kv_caches()
        for cache in self.caches.values():
            cache.zero_()

    def prepare_blocks(self, step):
        """Zero and copy the blocks that the scheduler names, as a model runner does."""
        for cache in self.caches.values():
            blocks = cache.unflatten(0, (self.kv_cache_config.num_blocks, -1))
            if step.new_block_ids_to_zero:
                blocks[step.new_block_ids_to_zero] = 0
        for cache in self.caches.values():
            blocks = cache.unflatten(0, (self.kv_cache_config.num_blocks, -1))
            for source, destination in step.kv_cache_block_copies or ():
                blocks[destination] = blocks[source]

    def context(self, group):
        sizes = self.vllm_config.parallel_config
        size = sizes.decode_context_parallel_size
        if size == 1 or not group.dcp_sharded:
            return Context()
        return Context(size, self.place, sizes.cp_kv_cache_interleave_size)

    def forward(self, block_ids, hashes, computed):
        """Run this rank's layers. Returns whether all the KV they read was right."""
        results = [
            self.layers[name].forward(
                self.caches[name],
                ids,
                group.block_size,
                hashes,
                computed,
                self.context(group),
            )
            for group, ids in zip(self.kv_cache_config.kv_cache_groups, block_ids)
            for name in group.layer_names
        ]
        return all(results)

    def receive_step(self, pickled_step, flush):
        """With `flush`, the connector saves blocks before the model reuses them."""
        self._backlog.append(step := pickle.loads(pickled_step))
        if flush:
            self.connector.handle_preemptions(step.kv_connector_metadata)

    def connector_step(self):
        """The connector's outputs for this step and any that were put off."""
        steps = [] if self.lagging else self._backlog
        outputs = [self._hooks.no_forward(step) for step in steps]
        if not ON_0_35:
            # Where there are checksums, they have been computed by now.
            self._hooks.add_kv_checksums(None)
        steps.clear()
        return outputs

    def shutdown(self):
        if self.connector:
            parts = getattr(self.connector, "sub_connectors", [self.connector])
            halves = [part.connector_worker for part in parts]
            nixl = [half for half in halves if hasattr(half, "nixl_wrapper")]
            for half in nixl:
                half._handshake_initiation_executor.shutdown(cancel_futures=True)
            self.connector.shutdown()
            # Closes the agent's sockets now, whoever still refers to the worker.
            for half in nixl:
                half.nixl_wrapper = None
        self.caches = {}
