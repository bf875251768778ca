"""A family as a model for `SimEngine`: its workers hold vLLM's own layers."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np

from testbed.families import absent_gpu
from testbed.families.case import Case
from testbed.families.contents import Share
from testbed.families.defaults import family_named
from testbed.families.shapes import MTP, TEXT_KEYS, Family
from testbed.sim.worker import Worker
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import prepare_kernel_block_sizes, select_common_block_size

ENGINE_ARGS = {
    "max_model_len": 16384,
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "distributed_executor_backend": "mp",
    # It needs CUDA's virtual memory. The tests of the GPU runner cover it.
    "enable_extensible_kv_cache": False,
}


def engine_args(family: Family) -> dict[str, Any]:
    # Media would need a processor's files.
    has_media = bool(family.fields.keys() & TEXT_KEYS)
    return ENGINE_ARGS | {"language_model_only": has_media}


def _group(rank: int, size: int) -> MagicMock:
    group = MagicMock(rank=rank, rank_in_group=rank, world_size=size)
    group.is_first_rank, group.is_last_rank = rank == 0, rank == size - 1
    group.device_group.rank.return_value = rank
    group.device_group.size.return_value = size
    return group


@contextlib.contextmanager
def _on_stage(config: Any, stage: int) -> Iterator[None]:
    """A context in which vLLM finds what a worker of this stage would."""
    sizes = config.parallel_config
    tp, pp = sizes.tensor_parallel_size, sizes.pipeline_parallel_size
    groups = {"_TP": tp, "_ETP": tp, "_EP": tp, "_WORLD": tp * pp, "_DP": 1, "_PCP": 1}
    groups["_DCP"] = sizes.decode_context_parallel_size
    groups = {name: _group(0, size) for name, size in groups.items()}
    with (
        patch.multiple(parallel_state, _PP=_group(stage, pp), **groups),
        set_current_vllm_config(config),
    ):
        yield


def _build(config: Any, stage: int) -> Any:
    """Build a stage's model, which enters its layers in the configuration."""
    config.compilation_config.static_all_moe_layers = []
    rotary_embedding._ROPE_DICT.clear()
    # Some models look at this. The default is CUDA, which the testbed cannot keep.
    transfer = config.kv_transfer_config or SimpleNamespace(kv_buffer_device=None)
    with _on_stage(config, stage), set_default_torch_dtype(config.model_config.dtype):
        with absent_gpu.building(), patch.object(transfer, "kv_buffer_device", "cuda"):
            models = [initialize_model(config)]
            if config.speculative_config and parallel_state.get_pp_group().is_last_rank:
                models.append(_build_draft(config))
        current_platform.update_block_size_for_backend(config)
    return models


def _build_draft(config: Any) -> Any:
    layers = config.compilation_config.static_forward_context
    of_target, draft = set(layers), config.speculative_config.draft_model_config
    model = initialize_model(config, model_config=draft)
    for name in layers.keys() - of_target:
        layers[name].is_draft_layer = True
    return model


def _layer_configs(config: Any, stage: int) -> dict[str, Any]:
    with _on_stage(config, stage):
        return attn_utils.get_kv_cache_layer_configs(config)


def specs_of(args: EngineArgs) -> dict[str, Any]:
    """Each layer's spec on the first worker."""
    config = args.create_engine_config()
    _modules = _build(config, stage=0)
    return {name: each.spec for name, each in _layer_configs(config, 0).items()}


class FamilyWorker(Worker):
    def load_model(self) -> None:
        self.wrong_layers: set[str] = set()
        # The ranks of a stage have the same shapes, so they share the first's modules.
        if self.rank == 0:
            self._modules = _build(self.vllm_config, self.stage)
            self.model.last_built = self
        first = self.model.last_built
        self.layers |= first.layers
        self.vllm_config.cache_config = copy.copy(first.vllm_config.cache_config)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return _layer_configs(self.vllm_config, self.stage)

    def kernel_block_sizes(self) -> list[int]:
        attention_groups = [
            [
                SimpleNamespace(
                    backend=self.layers[name].get_attn_backend(),
                    kv_cache_spec=spec,
                    layer_names=[name],
                )
                for name, spec in group.kv_cache_specs.items()
            ]
            for group in self.kv_cache_config.kv_cache_groups
        ]
        return prepare_kernel_block_sizes(self.kv_cache_config, attention_groups)

    def _shares(self, group_index: int) -> Iterator[Share]:
        group = self.kv_cache_config.kv_cache_groups[group_index]
        tp = self.vllm_config.parallel_config.tensor_parallel_size
        for name, spec in group.kv_cache_specs.items():
            whole, cache = self.model.whole[name], self.caches[name]
            place = self.rank, tp, self._tile(name, spec), self.context(group)
            yield Share(name, spec, whole, group, cache, *place, self.replay_start)

    @functools.cache  # noqa: B019
    def _tile(self, name: str, spec: Any) -> int:
        """The rows of a kernel's page, which a packed cache's view does not show."""
        if isinstance(spec, MambaSpec):
            return 1
        tokens = self.caches[name].shape[2] * spec.tokens_per_state
        backends = [self.layers[name].get_attn_backend()]
        with set_current_vllm_config(self.vllm_config):
            size = select_common_block_size(tokens, backends, [spec], [[name]])
        return int(spec.get_num_kernel_states(size))

    def forward(self, block_ids: Any, hashes: np.ndarray, computed: int) -> bool:
        for index, blocks in enumerate(block_ids):
            for share in self._shares(index):
                if not share.forward(blocks, hashes, computed):
                    self.wrong_layers.add(share.name)
        return not self.wrong_layers

    def export_state(self, group_index: int, block: int, hashes: np.ndarray) -> None:
        """Leave the state from the middle of a step in a block, as some kernels do."""
        for share in self._shares(group_index):
            share.write_state(block, hashes[-1])


class FamilyModel:
    """What `SimEngine` needs to know of a family.

    Attributes:
        whole: Each layer's spec at TP 1.
    """

    worker_class = FamilyWorker
    has_state = True

    def __init__(self, family: Family, with_mtp: bool = False) -> None:
        self.folder = family.folder
        self.engine_args = engine_args(family)
        args = self.engine_args | {
            "speculative_config": dict(MTP) if with_mtp else None
        }
        given = EngineArgs(str(self.folder), **args)
        self.num_layers = given.create_model_config().get_total_num_hidden_layers()
        self.whole = specs_of(given)

    def adjust(self, config: Any) -> None:
        """The family's own `config.json` says it all."""


@functools.cache
def _model(name: str, with_mtp: bool) -> FamilyModel:
    return FamilyModel(family_named(name), with_mtp)


def model_of(case: Case) -> FamilyModel:
    return _model(case.family, any("speculative" in each for each in case.settings))
