"""An executor whose workers all live in this process."""

import itertools
import pickle
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from threading import BrokenBarrierError

from testbed.sim import groups
from testbed.sim import model as toy
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput


@dataclass
class _Sequence:
    tokens: list
    block_ids: list
    replay_start: int
    corrupt: bool = False


class SimExecutor(Executor):
    """Runs each step at once; the engine core still takes its output in turn.

    Attributes:
        first_computed: By request, the first position that this engine computed.
        offloads: Whether the connector reads blocks that the scheduler has freed.
    """

    supports_pp = True
    offloads = False

    def __init__(self, vllm_config, model, memory, prepare=None):
        """`memory` is in bytes by stage; `prepare` is called with each new worker."""
        self.model, self.memory, self._prepare = model, memory, prepare
        super().__init__(vllm_config)

    def _init_executor(self):
        tp = self.parallel_config.tensor_parallel_size
        pp = self.parallel_config.pipeline_parallel_size
        width = tp * self.parallel_config.prefill_context_parallel_size
        new = self.model.worker_class
        self.workers = [
            new(self.vllm_config, self.model, self.memory[stage], stage, place)
            for stage, place in itertools.product(range(pp), range(width))
        ]
        for worker in self.workers if self._prepare else ():
            self._prepare(worker)
        self._pipelines = [groups.Pipeline(pp) for _ in range(width)]
        self.first_computed = {}
        self._sequences = {}

    def _call(self, worker, method, args):
        with groups.acting_for(worker, self._pipelines[worker.place]):
            if callable(method):
                return method(worker, *args)
            return getattr(worker, method)(*args)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        with groups.installed():
            return [self._call(worker, method, args) for worker in self.workers]

    def initialize_from_config(self, kv_cache_configs):
        """All workers at once, because the stages talk to each other."""
        call = "initialize_from_config", (kv_cache_configs,)
        with groups.installed(), ThreadPoolExecutor(len(self.workers)) as pool:
            futures = [pool.submit(self._call, w, *call) for w in self.workers]
            # Let the others fail by themselves, before they are woken by force.
            wait(futures, return_when=FIRST_EXCEPTION)
            wait(futures, timeout=5)
            for pipeline in self._pipelines:
                pipeline.barrier.abort()
        # The first worker's error, and not the quickest's, which would be chance.
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda e: isinstance(e, BrokenBarrierError))

    def compile_or_warm_up_model(self):
        self.collective_rpc("compile_or_warm_up_model")
        return []

    def check_health(self):
        pass

    def execute_model(self, scheduler_output, non_block=False):
        if self.kv_output_aggregator:
            step = pickle.dumps(scheduler_output)
            self.collective_rpc("receive_step", args=(step, self.offloads))
        sampled = self._run_model(scheduler_output)
        output = ModelRunnerOutput([*sampled], [*sampled.values()])
        if self.kv_output_aggregator:
            outputs = self.collective_rpc("connector_step")
            output = self.kv_output_aggregator.aggregate(
                [output, *itertools.chain(*outputs)]
            )
        self._result = Future()
        self._result.set_result(output)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output, non_block=False):
        return self._result if non_block else self._result.result()

    def _run_model(self, step):
        if step.new_block_ids_to_zero or step.kv_cache_block_copies:
            self.collective_rpc("prepare_blocks", args=(step,))
        computed = {}
        for new in step.scheduled_new_reqs:
            block_ids = [list(ids) for ids in new.block_ids]
            self._sequences[new.req_id] = _Sequence(
                [*new.prefill_token_ids], block_ids, new.replay_start
            )
            computed[new.req_id] = new.num_computed_tokens
        running = step.scheduled_cached_reqs
        for req_id, new_ids in zip(running.req_ids, running.new_block_ids):
            for ids, more in zip(self._sequences[req_id].block_ids, new_ids or ()):
                ids += more
        computed |= zip(running.req_ids, running.num_computed_tokens)
        return {
            req_id: self._advance(step, req_id, computed[req_id])
            for req_id in step.num_scheduled_tokens
        }

    def _advance(self, step, req_id, computed):
        count = step.num_scheduled_tokens[req_id]
        num_drafts = len(step.scheduled_spec_decode_tokens.get(req_id, ()))
        checkpoints = getattr(step, "mamba_prefill_checkpoints", None)
        self.first_computed.setdefault(req_id, computed)
        sequence = self._sequences[req_id]
        tokens = sequence.tokens
        # The scheduler counts drafts as accepted until it hears otherwise.
        computed = min(computed, len(tokens) - 1)
        accepted = toy.answer(tokens, tokens[-1] % (num_drafts + 1))
        rejected = [toy.WRONG_TOKEN] * (num_drafts - len(accepted))
        hashes = toy.prefix_hashes([*tokens, *accepted, *rejected][: computed + count])
        for worker in self.workers:
            worker.replay_start = sequence.replay_start
            sequence.corrupt |= not worker.forward(sequence.block_ids, hashes, computed)
            for group, requests in (checkpoints or {}).items():
                if req_id in requests:
                    offset, block = requests[req_id]
                    worker.export_state(group, block, hashes[: computed + offset])
        if computed + count < len(tokens):
            return []
        sampled = toy.answer(tokens, len(accepted) + 1)
        if sequence.corrupt:
            sampled = [toy.WRONG_TOKEN]
        tokens += sampled
        return sampled
