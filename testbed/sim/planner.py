"""vLLM's KV planner on a model's shape, with no cache allocated."""

import copy
import functools
import itertools
from typing import NamedTuple

from testbed.sim.model import Model
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import KVCacheGroup


class Capacity(NamedTuple):
    """How many tokens of full-length requests fit."""

    reported: int
    decode: int


@functools.cache
def _config():
    config = EngineArgs(
        model=str(Model("F" * 16).folder),
        dtype="float32",
        enable_prefix_caching=True,
        enforce_eager=True,
        skip_tokenizer_init=True,
    ).create_engine_config()
    config.cache_config.kv_cache_layout = "LBHNC"
    config.scheduler_config.async_scheduling = True
    return config


def _changed(config, **sections):
    config = copy.copy(config)
    for name, fields in sections.items():
        setattr(config, name, copy.copy(getattr(config, name)))
        vars(getattr(config, name)).update(fields)
    return config


class Planner:
    """Plans a model over stages that each have room for so many pages.

    A page is one block of one layer.
    """

    def __init__(self, model, partition, pages, context, block_size=16, batch=2048):
        self.config = config = _changed(
            _config(),
            cache_config={"block_size": block_size},
            model_config={"max_model_len": context, "original_max_model_len": context},
            parallel_config={"pipeline_parallel_size": len(partition)},
            scheduler_config={"max_num_batched_tokens": batch},
        )
        self.stages = [
            {
                name: layer.get_kv_cache_config(config)
                for name, layer in model.layers(range(*span), False, 0, 1).items()
            }
            for span in itertools.pairwise([0, *itertools.accumulate(partition)])
        ]
        self._layers = {n: c for stage in self.stages for n, c in stage.items()}
        page_bytes = next(iter(self._layers.values())).spec.page_size_bytes
        self.memory = [count * page_bytes for count in pages]

    def stock_groups(self):
        return planning.get_global_kv_cache_groups(self.config, self.stages)

    def chosen_groups(self):
        from vllm.v1.core.pp_grouping import regroup_for_pipeline

        stock = self.stock_groups()
        chosen = regroup_for_pipeline(self.config, self.stages, self.memory, stock)
        return chosen or stock

    def all_groupings(self, most):
        """Each way to deal each kind of layer into groups, `most` groups in all."""
        kinds = planning._bucket_layers(self._layers)
        fullest = [max(len(k.keys() & s.keys()) for s in self.stages) for k in kinds]
        for counts in itertools.product(*(range(1, n + 1) for n in fullest)):
            if sum(counts) <= most:
                yield [
                    KVCacheGroup.from_layers(dict([*kind.items()][i::count]))
                    for kind, count in zip(kinds, counts)
                    for i in range(count)
                ]

    def capacity(self, groups):
        """By vLLM's own sums. Zero if the engine would not start."""
        try:
            plan, _ = planning.plan_kv_cache(
                self.config, self.stages, self.memory, groups
            )
        except ValueError:
            return Capacity(0, 0)
        decoding = _changed(self.config, scheduler_config={"max_num_batched_tokens": 0})
        return Capacity(
            *(
                kv_cache_utils.get_kv_cache_capacity(config, plan)[0]
                for config in (self.config, decoding)
            )
        )
