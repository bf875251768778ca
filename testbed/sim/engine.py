"""A real engine core over the simulated executor, stepped by the test."""

import contextlib
import functools
import json
import os
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from unittest.mock import Mock, patch

from msgspec import msgpack

from testbed.engines.servers import CONNECTORS, free_port
from testbed.layout import Layout
from testbed.sim.executor import SimExecutor
from vllm import SamplingParams
from vllm.config import KVTransferConfig, SpeculativeConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import (
    base_scheduler,
    base_worker,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine import core as engine_core
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.request import Request

# How long a hang is waited for. A run that expects hangs sets fewer seconds.
_PATIENCE = int(os.environ.get("STAGEWISE_TESTBED_PATIENCE", 30))
_DEFAULT_ARGS = {"enforce_eager": True, "max_num_seqs": 8, "skip_tokenizer_init": True}


@contextlib.contextmanager
def _as_gpu():
    """On a CPU the connector never uses its host buffer."""
    gpu = Mock(wraps=current_platform, device_type="cuda")
    with (
        patch.object(base_worker, "current_platform", gpu),
        patch.object(base_scheduler, "current_platform", gpu),
    ):
        yield


def sleep_mode():
    """A context in which the CPU platform accepts `enable_sleep_mode`."""
    return patch.object(
        type(current_platform), "is_sleep_mode_available", lambda _: True
    )


def _drafting(config, count):
    """The executor does the guessing, so any method without a model serves."""
    return SpeculativeConfig(
        method="ngram",
        prompt_lookup_max=2,
        num_speculative_tokens=count,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


class _NoEncoder(Request):
    """Its multimodal items are hashed, but there is no encoder to run them."""

    num_encoder_inputs = 0


def _identify(params, max_tokens, name, n=1, stop=None):
    sampling = SamplingParams(
        n=n,
        max_tokens=max_tokens,
        ignore_eos=True,
        stop_token_ids=stop and [stop],
        extra_args={"kv_transfer_params": json.loads(json.dumps(params))},
    )
    return f"{name or uuid.uuid4().hex}-{uuid.uuid4().hex[:8]}", sampling


def samples(n, params, max_tokens=4, name=None):
    """What vLLM makes of `n`: each sample's arguments for `add`."""
    request_id, sampling = _identify(params, max_tokens, name, n)
    parent = ParentRequest(Mock(request_id=request_id, params=sampling))

    def as_received(sample_id, sampling):
        unset = ["mm_features", "pooling_params", "lora_request", "cache_salt"]
        sent = EngineCoreRequest(
            request_id=sample_id,
            external_req_id=request_id.rpartition("-")[0],
            prompt_token_ids=[0],
            sampling_params=(sampling := sampling.clone()),
            arrival_time=0,
            **dict.fromkeys([*unset, "data_parallel_rank"]),
        )
        own = Request.from_engine_core_request(sent, None).kv_transfer_params
        sampling.extra_args = {"kv_transfer_params": own}
        return sample_id, sampling

    return [as_received(*parent.get_child_info(index)) for index in range(n)]


@dataclass
class Reply:
    """What has come back for a request so far."""

    id: str
    prompt: list
    tokens: list = field(default_factory=list)
    finish_reason: str | None = None
    params: dict | None = None
    error: str | None = None


class SimEngine:
    """An engine that does nothing until it is stepped.

    Attributes:
        sent: How often the scheduler was told that each request's KV was sent.
        stats: The connector's counters, summed over workers and steps.
        quarantined_blocks: What the gauge of that name would show.
        stuck_peers: The same.
    """

    def __init__(
        self,
        model,
        layout,
        *,
        role="kv_both",
        mode="pull",
        blocks=64,
        memory=None,
        regroup=None,
        host_buffer=False,
        policy="fail",
        checksum=False,
        extra=None,
        async_scheduling=False,
        drafts=0,
        dcp=1,
        pcp=1,
        prepare=None,
        port=None,
        engine_id=None,
        weights_id=None,
        env=None,
        **args,
    ):
        """Start the engine.

        Args:
            model: A `Model`, or anything else that names its workers and arguments.
            layout: Such as `2x3:1,5,2`.
            role: The KV role, or None for no connector.
            mode: `pull` or `push`.
            blocks: The size of the pool, unless `memory` is given.
            memory: The bytes for KV on each worker, or a list of them by stage.
            regroup: Whether to choose groups by stage, or None for vLLM's default.
            host_buffer: Whether to pretend to be a GPU that NIXL cannot address.
            policy: What to do when a load fails.
            checksum: Whether to set `enable_kv_checksum`.
            extra: More of the connector's settings.
            async_scheduling: The default on a GPU; the CPU platform turns it off.
            drafts: How many tokens a step guesses. It needs `async_scheduling`.
            dcp: The decode context parallel size, which the CPU platform refuses.
            pcp: The prefill context parallel size. Its ranks each compute all the KV
                that they keep, where real ones gather it from each other.
            prepare: Called with each worker, where a real one loads the model.
            port: The side channel's.
            engine_id: The connector's, if it is not to be random.
            weights_id: The connector's name for the weights.
            env: Environment variables.
            **args: More of vLLM's engine arguments.
        """
        self.model, self.layout, self.mode = model, Layout.parse(layout), mode
        self._replies, self.sent, self.stats = {}, Counter(), Counter()
        self.quarantined_blocks = self.stuck_peers = 0
        if role:
            args["kv_transfer_config"] = KVTransferConfig(
                kv_connector=CONNECTORS[mode],
                kv_role=role,
                engine_id=engine_id,
                kv_buffer_device="cpu",
                kv_load_failure_policy=policy,
                # A lease this long never ends, so only a reader can free blocks.
                kv_connector_extra_config={"kv_lease_duration": 3600} | (extra or {}),
                **{"enable_kv_checksum": True} if checksum else {},
                **{"weights_id": weights_id} if weights_id else {},
            )
        args = (
            _DEFAULT_ARGS
            | model.engine_args
            | {
                "model": str(model.folder),
                "tensor_parallel_size": self.layout.tp,
                "pipeline_parallel_size": self.layout.pp,
                "num_gpu_blocks_override": None if memory else blocks,
            }
            | args
        )
        env = self.layout.env | (env or {})
        env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(port or free_port())
        if regroup is not None:
            env["VLLM_PP_KV_CACHE_GROUPING"] = str(int(regroup))
        if not isinstance(memory, list):
            memory = [memory or 1 << 30] * self.layout.pp
        with (
            patch.dict(os.environ, env),
            # Both assume one engine per process.
            patch.object(engine_core, "enable_envs_cache"),
            patch.object(engine_core, "freeze_gc_heap"),
            _as_gpu() if host_buffer else contextlib.nullcontext(),
        ):
            self.config = config = EngineArgs(**args).create_engine_config()
            config.scheduler_config.async_scheduling = async_scheduling
            if dcp > 1:
                config.parallel_config.decode_context_parallel_size = dcp
            config.parallel_config.prefill_context_parallel_size = pcp
            config.parallel_config.world_size *= pcp
            if drafts:
                config.speculative_config = _drafting(config, drafts)
            model.adjust(config)
            executor = functools.partial(
                SimExecutor, model=model, memory=memory, prepare=prepare
            )
            self.core = engine_core.EngineCore(config, executor, collect_stats=False)
        self.scheduler, self.executor = self.core.scheduler, self.core.model_executor
        self.workers = self.executor.workers
        if role:
            self._watch_connector_output()

    def _watch_connector_output(self):
        update = self.scheduler.connector.update_connector_output

        def watched(output):
            self.sent.update(output.finished_sending or ())
            if stats := output.kv_connector_stats:
                self.stats.update({k: sum(values) for k, values in stats.data.items()})
            update(output)
            if stats := self.scheduler.connector.get_kv_connector_stats():
                for gauge in ("quarantined_blocks", "stuck_peers"):
                    for value in stats.data.pop(gauge, ()):
                        setattr(self, gauge, value)
                self.stats.update({k: sum(values) for k, values in stats.data.items()})

        self.scheduler.connector.update_connector_output = watched

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.executor.shutdown()
        # The side channel takes a second to notice.
        threading.Thread(target=self.scheduler.shutdown).start()

    def submit(self, prompt, params=None, max_tokens=4, name=None, stop=None, **fields):
        """Queue a request, with more fields. Both legs of one request share a name."""
        return self.add(
            prompt, *_identify(params, max_tokens, name, stop=stop), **fields
        )

    def add(self, prompt, request_id, sampling, **fields):
        reply = Reply(request_id, prompt)
        request = _NoEncoder(
            request_id=reply.id,
            sampling_params=sampling,
            pooling_params=None,
            block_hasher=self.core.request_block_hasher,
            **{"prompt_token_ids": list(prompt)} | fields,
        )
        self._replies[reply.id] = reply
        self.core.add_request(request)
        return reply

    def abort(self, reply):
        self.core.abort_requests([reply.id])
        reply.finish_reason = "abort"

    def is_busy(self):
        return bool(self.scheduler.has_requests() or self.core.batch_queue)

    def step(self):
        """One turn of the engine's busy loop."""
        if not self.is_busy():
            return
        for outputs in (self.core.step_fn()[0] or {}).values():
            for output in outputs.outputs:
                reply = self._replies[output.request_id]
                reply.tokens += output.new_token_ids
                if output.finish_reason is not None:
                    reply.finish_reason = str(output.finish_reason)
                    reply.params = output.kv_transfer_params
                    error = getattr(output, "error", None)
                    reply.error = error and error.message

    @property
    def address(self):
        """What a proxy knows of this engine before it has had any reply."""
        connector = self.scheduler.connector.connector_scheduler
        return {
            "remote_engine_id": connector.engine_id,
            "remote_host": connector.side_channel_host,
            "remote_port": connector.side_channel_port,
            "tp_size": self.layout.tp,
            "pp_size": self.layout.pp,
        }

    def stage(self, index):
        index %= self.layout.pp
        return [worker for worker in self.workers if worker.stage == index]

    @property
    def groups(self):
        """The index of each layer's cache group."""
        return {
            name: index
            for worker in self.workers
            for index, group in enumerate(worker.kv_cache_config.kv_cache_groups)
            for name in group.layer_names
        }

    def leave_out_of_handshake(self, name):
        """Describe this engine without a field, as stock vLLM does."""
        served = self.scheduler.connector.connector_scheduler._handshake_data
        for rank, data in served.items():
            payload = msgpack.decode(data)
            metadata = msgpack.decode(payload["agent_metadata_bytes"])
            metadata.pop(name, None)
            payload["agent_metadata_bytes"] = msgpack.encode(metadata)
            served[rank] = msgpack.encode(payload)

    def break_nixl(self, stage, call="make_prepped_xfer"):
        """Make a call fail on a stage's first worker. Returns a function to mend it."""
        agent = self.stage(stage)[0].connector.connector_worker.nixl_wrapper
        setattr(agent, call, Mock(side_effect=OSError("the network card is gone")))
        return lambda: delattr(agent, call)

    def set_timeout(self, seconds, workers=None):
        """Change `kv_transfer_timeout`, as a cold start may not fit a short one."""
        for worker in workers or self.workers:
            worker.connector.connector_worker._transfer_timeout = seconds

    @contextlib.contextmanager
    def handshakes_held(self):
        gate = threading.Event()

        def held(shake, *args, **options):
            gate.wait()
            return shake(*args, **options)

        for worker in self.workers:
            nixl = worker.connector.connector_worker
            nixl._nixl_handshake = functools.partial(held, nixl._nixl_handshake)
        try:
            yield
        finally:
            gate.set()

    def sleep(self):
        """The connector's part in a sleep, which loses the KV cache."""
        run_until(lambda: not self.is_busy(), self)
        assert self.scheduler.reset_prefix_cache()
        self.executor.collective_rpc("discard_kv_caches")

    def wake_up(self):
        self.executor.collective_rpc(lambda w: w.connector.restore_kv_caches())
        self.core._set_kv_connector_handshake_metadata()

    def checkpoint(self):
        """The connector's part in a checkpoint and its restore, in vLLM's order."""
        self.sleep()
        self.scheduler.connector.checkpoint_prepare()
        self.executor.collective_rpc(lambda w: w.connector.checkpoint_prepare())
        self.config.kv_transfer_config.engine_id = uuid.uuid4().hex
        self.executor.collective_rpc(lambda w: w.connector.checkpoint_restore())
        self.scheduler.connector.checkpoint_restore()
        self.wake_up()

    def end_leases(self):
        for worker in self.workers:
            leases = worker.connector.connector_worker._reqs_to_send
            leases.update(dict.fromkeys(leases, 0.0))

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


def run_until(condition, *engines, seconds=_PATIENCE, otherwise="nothing happened"):
    """Step the engines in turn until the condition holds."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{otherwise} after {seconds} s"
        for engine in engines:
            engine.step()
        time.sleep(0.001)
