"""VLLM 0.10.2's scheduler, aggregator and connectors over real NIXL, in one process.

Threads stand in for process groups. In place of a model, each worker writes numbers
that depend on the layer, head, token and position, and checks those that it would read.
"""

import itertools
import os
import random
import threading
import time
import uuid
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers

from testbed import models
from testbed.engines.servers import free_port
from testbed.layout import Layout
from vllm import SamplingParams
from vllm.attention.selector import _cached_get_attn_backend, get_attn_backend
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl_connector import NixlConnector
from vllm.distributed.utils import get_pp_indices
from vllm.engine.arg_utils import EngineArgs
from vllm.utils import sha256
from vllm.v1.attention.backends.utils import get_kv_cache_layout
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
    SlidingWindowSpec,
)
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    KVConnectorOutput,
)
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

LAYERS, HEADS, HEAD_SIZE, CHUNK = 6, 4, 2, 32
# With `chunked`, as in Llama 4, the other layers see only their chunk of tokens.
GLOBAL_LAYERS = (2, 5)
# Arguments for a model whose layers all have a sliding window.
WINDOWED = {
    "hf_overrides": {"sliding_window": 32},
    "max_num_batched_tokens": 64,
    "max_num_seqs": 8,
}
# Arguments for an engine that loads KV with no proof.
UNCHECKED = {"transfer": {"kv_connector_extra_config": {"check_input": False}}}
_thread = threading.local()


def new_prompt(length):
    return models.random_prompt(length, random.random())


def engine_config(layout, kind="llama", connector=True, transfer=None, **args):
    tp, pp, _ = Layout.parse(layout)
    transfer = KVTransferConfig(
        kv_connector="NixlConnector", kv_role="kv_both", **transfer or {}
    )
    defaults = {"dtype": "float32", "block_size": 16, "max_model_len": 1024}
    return EngineArgs(
        model=str(models.generated(kind).path),
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        distributed_executor_backend="mp",
        skip_tokenizer_init=True,
        enforce_eager=True,
        swap_space=0,
        kv_transfer_config=transfer if connector else None,
        **defaults | args,
    ).create_engine_config()


class _Meeting:
    def __init__(self, size):
        self.items, self.barrier = [None] * size, threading.Barrier(size, timeout=60)


def _all_gather_object(items, item, group):
    meeting, rank = group
    meeting.items[rank] = item
    meeting.barrier.wait()
    items[:] = meeting.items


def _group(meeting, rank):
    size = len(meeting.items)
    return SimpleNamespace(
        world_size=size, rank_in_group=rank, cpu_group=(meeting, rank)
    )


class _ThisThreads:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(_thread.groups[self._name], attribute)


class Worker:
    def __init__(self, config, groups, layers, blocks, chunked):
        _thread.groups = self.groups = groups
        self.connector = NixlConnector(config, KVConnectorRole.WORKER)
        self.inner = self.connector.connector_worker
        model, self.size = config.model_config, config.cache_config.block_size
        tp, self.window = groups["tp"], model.get_sliding_window() or 10**6
        count = 1 if model.use_mla else max(HEADS // tp.world_size, 1)
        first = 0 if model.use_mla else tp.rank_in_group * HEADS // tp.world_size
        self.heads, self.chunked = torch.arange(first, first + count), chunked
        backend = get_attn_backend(
            HEAD_SIZE, model.dtype, "auto", self.size, use_mla=model.use_mla
        )
        shape = backend.get_kv_cache_shape(blocks, self.size, count, HEAD_SIZE)
        order = backend.get_kv_cache_stride_order()
        self.caches, self.pages = {}, {}
        # The model runner lists layers by attention backend.
        for layer in sorted(layers, key=lambda i: chunked and i in GLOBAL_LAYERS):
            cache = torch.empty_permuted(shape, order, dtype=model.dtype).zero_()
            self.caches[f"model.layers.{layer}.self_attn.attn"] = cache
            self.pages[layer] = backend.get_impl_cls().pages(None, cache)

    def register(self):
        _thread.groups = self.groups
        self.connector.register_kv_caches(self.caches)

    def compute(self, tokens, table, start, end):
        """Write the KV of some tokens. Returns whether that before them is right."""
        position, right = torch.arange(end), True
        table, tokens = torch.tensor(table), torch.tensor(tokens[:end])
        for layer, pages in self.pages.items():
            local = self.chunked and layer not in GLOBAL_LAYERS
            first = max(start - self.window + 1, 0)
            old = slice(start - start % CHUNK if local else first, start)
            for half, page in enumerate(pages):
                page = page.view(*page.shape[:2], -1, HEAD_SIZE)
                code = (tokens + position * 7)[:, None] * 64 + self.heads * 16
                wanted = (code + layer * 2 + half)[..., None].to(page.dtype)
                where = table[position // self.size], position % self.size
                page[where[0][start:], where[1][start:]] = wanted[start:]
                right &= bool((page[where][old] == wanted[old]).all())
        return right


class Side:
    """One engine. `replies` has the last output of each finished request."""

    def __init__(
        self, layout, blocks=128, env=None, chunked=False, port=None, **arguments
    ):
        tp, pp, _ = parsed = Layout.parse(layout)
        port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port or free_port(span=tp))}
        self.config = config = engine_config(layout, **arguments)
        config.cache_config.num_gpu_blocks = blocks
        if chunked:
            config.model_config.hf_config.model_type = "llama4"
            config.model_config.hf_text_config = transformers.Llama4TextConfig(
                num_key_value_heads=HEADS,
                attention_chunk_size=CHUNK,
                no_rope_layers=[int(i not in GLOBAL_LAYERS) for i in range(LAYERS)],
            )
        get_kv_cache_layout.cache_clear()
        _cached_get_attn_backend.cache_clear()
        rows, columns = [_Meeting(tp) for _ in range(pp)], []
        columns += (_Meeting(pp) for _ in range(tp))
        with (
            patch.dict(os.environ, port | parsed.env | (env or {})),
            patch.multiple(
                parallel_state, _TP=_ThisThreads("tp"), _PP=_ThisThreads("pp")
            ),
            patch("torch.distributed.all_gather_object", _all_gather_object),
            set_current_vllm_config(config),
        ):
            self.workers = [
                Worker(
                    config,
                    {"tp": _group(rows[s], r), "pp": _group(columns[r], s)},
                    range(*get_pp_indices(LAYERS, s, pp)),
                    blocks,
                    chunked,
                )
                for s, r in itertools.product(range(pp), range(tp))
            ]
            # Its threads are daemons: on stock, a stage waits for its port for ever.
            with ThreadPool(tp * pp) as pool:
                pool.map_async(Worker.register, self.workers, 1).get(timeout=60)
            self.scheduler = new_scheduler(config, blocks)
        self.aggregator = KVOutputAggregator(tp * pp)
        self.replies, self.wrong, self.computed = {}, set(), {}

    @property
    def used_blocks(self):
        return used_blocks(self.scheduler)

    def submit(self, prompt, params=None, max_tokens=1, request_id=None, **more):
        return submit(self.scheduler, prompt, params, max_tokens, request_id, **more)

    def schedule(self):
        """A batch, with what the model needs to know as of now."""
        batch, work = self.scheduler.schedule(), {}
        for name, count in batch.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            (table,) = self.scheduler.kv_cache_manager.get_block_ids(name)
            end = request.num_computed_tokens
            work[name] = list(request.all_token_ids), table, end - count, end
            self.computed[name] = self.computed.get(name, 0) + count
        return batch, work

    def run(self, batch, work):
        outputs = []
        for worker in self.workers:
            worker.connector.bind_connector_metadata(batch.kv_connector_metadata)
            worker.connector.start_load_kv(None)
            self.wrong |= {name for name in work if not worker.compute(*work[name])}
            done = worker.connector.get_finished(batch.finished_req_ids)
            sampling = {
                name: end == len(all_) for name, (all_, _, _, end) in work.items()
            }
            outputs.append(model_output(sampling, KVConnectorOutput(*done)))
        return self.aggregator.aggregate(outputs)

    def finish(self, batch, output):
        for outputs in self.scheduler.update_from_output(batch, output).values():
            self.replies |= {o.request_id: o for o in outputs.outputs if o.finished}

    def step(self):
        batch, work = self.schedule()
        self.finish(batch, self.run(batch, work))

    def step_until(self, condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the engine got no further"
            self.step()
            time.sleep(0.002)

    def complete(self, prompt, params=None, max_tokens=1, request_id=None, **more):
        name = self.submit(prompt, params, max_tokens, request_id, **more)
        self.replies.pop(name, None)
        self.step_until(lambda: name in self.replies)
        return self.replies[name]


def new_scheduler(config, blocks):
    kv_cache_utils.init_none_hash(sha256)
    config.cache_config.num_gpu_blocks = blocks
    shape = config.cache_config.block_size, 1, 1, torch.half, False
    window = config.model_config.get_sliding_window()
    spec = SlidingWindowSpec(*shape, window) if window else FullAttentionSpec(*shape)
    caches = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)])
    return Scheduler(config, caches, StructuredOutputManager(config))


def used_blocks(scheduler):
    pool = scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


def submit(scheduler, prompt, params=None, max_tokens=1, request_id=None, **more):
    extra = {"kv_transfer_params": params and dict(params)}
    request = Request(
        request_id or uuid.uuid4().hex,
        prompt,
        SamplingParams(max_tokens=max_tokens, extra_args=extra),
        pooling_params=None,
        eos_token_id=None,
        block_hasher=kv_cache_utils.get_request_block_hasher(
            scheduler.block_size, sha256
        ),
        **more,
    )
    scheduler.add_request(request)
    return request.request_id


def model_output(sampling, connector_output=None):
    """`sampling` says of each request in the batch whether it gets a token."""
    return replace(
        EMPTY_MODEL_RUNNER_OUTPUT,
        req_ids=list(sampling),
        req_id_to_index={name: i for i, name in enumerate(sampling)},
        sampled_token_ids=[[7] * sampled for sampled in sampling.values()],
        kv_connector_output=connector_output,
    )


def prefill(producer, prompt, max_tokens=1, **more):
    """The request's id, and what a proxy passes on."""
    reply = producer.complete(prompt, {"do_remote_decode": True}, max_tokens, **more)
    return reply.request_id, reply.kv_transfer_params


def assert_decodes(consumer, prompt, name, params):
    """It computes only the prompt's last token, and finds all other KV right."""
    consumer.computed.pop(name, None)
    reply = consumer.complete(prompt, params, 1, name)
    assert (reply.stop_reason, str(reply.finish_reason)) == (None, "length")
    assert name not in consumer.wrong and consumer.computed[name] == 1


def assert_fails(consumer, prompt, name, params, says):
    reply = consumer.complete(prompt, params, 1, name)
    assert name not in consumer.wrong, "wrong tokens"
    assert str(reply.finish_reason) == "abort" and not reply.new_token_ids
    assert says in reply.stop_reason
    assert not consumer.used_blocks


def assert_computes(consumer, prompt, name, params):
    """It loads nothing."""
    reply = consumer.complete(prompt, params, 1, name)
    assert name not in consumer.wrong, "wrong tokens"
    assert str(reply.finish_reason) == "length"
    assert consumer.computed[name] == len(prompt)


def assert_transfers(producer, consumer, lengths=(5, 16, 17, 100)):
    """Then once more with a prefix that the consumer already has."""
    prompts = [new_prompt(length) for length in lengths]
    for prompt in [*prompts, prompts[-1] + new_prompt(40)]:
        assert_decodes(consumer, prompt, *prefill(producer, prompt))
    producer.step_until(lambda: not producer.used_blocks)
    assert not consumer.used_blocks and not producer.wrong
