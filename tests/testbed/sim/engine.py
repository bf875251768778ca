"""A real engine core over the simulated executor, stepped by the test."""

import functools
import json
import os
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from unittest.mock import patch

from tests.testbed.engines import free_port
from tests.testbed.layout import Layout
from tests.testbed.sim.executor import SimExecutor
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine import core as engine_core
from vllm.v1.request import Request

BLOCK_SIZE = 32


@dataclass
class Reply:
    """What has come back for a request so far."""

    id: str
    prompt: list
    tokens: list = field(default_factory=list)
    finish_reason: str | None = None
    params: dict | None = None


class SimEngine:
    """An engine that does nothing until it is stepped.

    Attributes:
        sent: How often the scheduler was told that each request's KV was sent.
        stats: The connector's counters, summed over workers and steps.
    """

    def __init__(
        self,
        model,
        layout,
        *,
        role="kv_both",
        connector="NixlConnector",
        blocks=64,
        policy="fail",
        extra=None,
        async_scheduling=False,
        **args,
    ):
        self.model, self.layout = model, Layout.parse(layout)
        self._replies, self.sent, self.stats = {}, Counter(), Counter()
        transfer = KVTransferConfig(
            kv_connector=connector,
            kv_role=role,
            kv_buffer_device="cpu",
            kv_load_failure_policy=policy,
            # A lease this long never ends, so only a reader can free blocks.
            kv_connector_extra_config={"num_threads": 0, "kv_lease_duration": 3600}
            | (extra or {}),
        )
        defaults = {
            "block_size": BLOCK_SIZE,
            "dtype": "float32",
            "enable_prefix_caching": True,
            "enforce_eager": True,
            "max_model_len": 512,
            "max_num_batched_tokens": 256,
            "max_num_seqs": 8,
            "skip_tokenizer_init": True,
        }
        env = self.layout.env | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        with (
            patch.dict(os.environ, env),
            # Both assume one engine per process.
            patch.object(engine_core, "enable_envs_cache"),
            patch.object(engine_core, "freeze_gc_heap"),
        ):
            config = EngineArgs(
                model=str(model.folder),
                tensor_parallel_size=self.layout.tp,
                pipeline_parallel_size=self.layout.pp,
                num_gpu_blocks_override=blocks,
                kv_transfer_config=transfer,
                **defaults | args,
            ).create_engine_config()
            # The CPU platform turns it off, but it is the default on a GPU.
            config.scheduler_config.async_scheduling = async_scheduling
            executor = functools.partial(SimExecutor, model=model)
            self.core = engine_core.EngineCore(config, executor, collect_stats=False)
        self.scheduler, self.executor = self.core.scheduler, self.core.model_executor
        self.workers = self.executor.workers
        self._watch_connector_output()

    def _watch_connector_output(self):
        update = self.scheduler.connector.update_connector_output

        def watched(output):
            self.sent.update(output.finished_sending or ())
            if stats := output.kv_connector_stats:
                self.stats.update({k: sum(values) for k, values in stats.data.items()})
            update(output)

        self.scheduler.connector.update_connector_output = watched

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.executor.shutdown()
        # The side channel takes a second to notice.
        threading.Thread(target=self.scheduler.shutdown).start()

    def submit(self, prompt, params=None, max_tokens=4, name=None):
        """Queue a request. Both legs of one request share a name."""
        reply = Reply(f"{name or uuid.uuid4().hex}-{uuid.uuid4().hex[:8]}", prompt)
        sampling = SamplingParams(
            max_tokens=max_tokens,
            ignore_eos=True,
            extra_args={"kv_transfer_params": json.loads(json.dumps(params))},
        )
        request = Request(
            request_id=reply.id,
            prompt_token_ids=list(prompt),
            sampling_params=sampling,
            pooling_params=None,
            block_hasher=self.core.request_block_hasher,
        )
        self._replies[reply.id] = reply
        self.core.add_request(request)
        return reply

    def abort(self, reply):
        self.core.abort_requests([reply.id])
        reply.finish_reason = "abort"

    def step(self):
        """One turn of the engine's busy loop."""
        if not (self.scheduler.has_requests() or self.core.batch_queue):
            return
        for outputs in (self.core.step_fn()[0] or {}).values():
            for output in outputs.outputs:
                reply = self._replies[output.request_id]
                reply.tokens += output.new_token_ids
                if output.finish_reason is not None:
                    reply.finish_reason = str(output.finish_reason)
                    reply.params = output.kv_transfer_params

    def stage(self, index):
        index %= self.layout.pp
        return [worker for worker in self.workers if worker.stage == index]

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


def run_until(condition, *engines, seconds=30):
    """Step the engines in turn until the condition holds."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"nothing happened for {seconds} s"
        for engine in engines:
            engine.step()
        time.sleep(0.001)
