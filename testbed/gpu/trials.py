"""The engines that run on the GPU, and what is asked of them."""

import contextlib
import functools
import itertools
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from testbed import mtp
from testbed.engines.servers import Engine, wait_until
from testbed.gpu import ONE_GPU
from testbed.gpu.judge import Judge
from testbed.judges import pairs, reuse
from testbed.layout import Layout
from testbed.store import objects as store

# Within a block; across a few; beyond a window; in two steps of the scheduler.
LENGTHS = (5, 33, 95, 257, 700, 2500)
_WORKER_BYTES = 2 << 30
_ARGS = (
    "--skip-tokenizer-init",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=2048",
    "--worker-cls=testbed.gpu.worker.SharingWorker",
)
# What needs a GPU for each worker.
_ONE_GPU_ARGS = ("--distributed-executor-backend=mp", "--disable-custom-all-reduce")
_ONE_GPU_ENV = {ONE_GPU: "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
_TRITON = "--attention-backend=TRITON_ATTN"
# So that a push has many chunks to stream.
_SMALL_STEPS = "--max-num-batched-tokens=512"
# The default kernels for these need FlashInfer and CUTLASS, which are not installed.
_GDN = "--gdn-prefill-backend=triton"
_FLASH_3 = "--attention-config.flash_attn_version=3"
# A small model's prefill is over before a decode leg that left with it has arrived.
_LEAD_SECONDS = 0.5


@dataclass(frozen=True)
class Trial:
    """Engines that each send KV to every other. In the store, the first writes.

    An engine is its layout, and then any arguments.
    """

    mode: str
    engines: Sequence[str]
    kind: str = "llama"
    dtype: str = "bfloat16"
    tolerance: float = 0.2
    env: dict[str, str] = field(default_factory=dict)
    args: Sequence[str] = ()


TRIALS = {
    "pull": Trial("pull", ["1x1", f"1x2 --block-size=48 {_TRITON}", "2x2"]),
    "push": Trial(
        "push",
        ["1x1", f"1x2:2,4 --block-size=48 {_TRITON}", "2x1 --block-size=32"],
        env={"VLLM_PP_TRANSPORT": "nccl"},
        args=[_SMALL_STEPS],
    ),
    "mamba": Trial("pull", ["1x1", "1x2"], "nemotron-h"),
    "mla": Trial("pull", ["1x1", "1x2"], "mla"),
    "window": Trial("push", ["1x1", "1x2 --block-size=32"], "gemma2"),
    "gdn": Trial("push", ["1x2", "2x1"], "qwen3.5", args=[_SMALL_STEPS, _GDN]),
    "mtp": Trial("pull", ["1x2", "1x2:3,1"], "mtp", args=mtp.ARGS),
    "store": Trial("store", ["1x2", "2x1"]),
    "float32-tcp": Trial(
        "pull",
        ["1x1 --block-size=32", "1x2 --block-size=48"],
        dtype="float32",
        tolerance=2e-3,
        env={"UCX_TLS": "tcp,self,cuda_copy", "TRITON_F32_DEFAULT": "ieee"},
    ),
    "fp8": Trial(
        "pull",
        [f"1x1 {_FLASH_3}", f"1x1 {_TRITON}"],
        args=["--kv-cache-dtype=fp8"],
        tolerance=1.0,
    ),
}


def _start(trial: Trial, text: str, judge: Judge, logs: Path, args, env) -> Engine:
    layout, *own = text.split()
    share = _WORKER_BYTES / torch.cuda.get_device_properties(0).total_memory
    own += [*_ARGS, f"--dtype={trial.dtype}", f"--gpu-memory-utilization={share:.3f}"]
    sizes = Layout.parse(layout)
    if sizes.tp * sizes.pp > torch.cuda.device_count():
        own, env = [*own, *_ONE_GPU_ARGS], env | _ONE_GPU_ENV
    is_store = trial.mode == "store"
    how = {"connector": reuse.AIBRIX} if is_store else {"mode": trial.mode}
    model = judge.model._replace(engine_args=())  # Those are for a CPU.
    return Engine(
        model,
        layout,
        logs,
        runner="cuda",
        args=[*own, *trial.args, *args],
        env=env,
        **how,
    )


def _describe(engine: Engine) -> str:
    """What the engine says that it runs."""
    log = engine.log
    backends = set(re.findall(r"\| +\d+ \| ([A-Z_\d]+) +\|", log))
    facts = [
        *sorted(backends),
        f"blocks of {engine.samples('cache_config_info')[0].labels['block_size']}",
        "CUDA graphs" if "Graph capturing finished" in log else "eager",
        *(["torch.compile"] if "Starting torch.compile" in log else []),
        *{f"stages by {how}" for how in re.findall(r"PP transport: (.*?) \(", log)},
    ]
    return f"{engine.name} ({', '.join(facts)})"


def _exchange(
    judge: Judge, producer: Engine, consumer: Engine, both: Callable[..., dict]
) -> tuple[int, float]:
    """The tokens received and the error, if `both` sends each prompt's legs."""
    # The consumer may compute each prompt's last token itself.
    tokens = 2 * sum(len(prompt) - 1 for prompt in judge.prompts)
    with pairs.receiving(consumer, tokens):
        error = judge.worst(lambda prompt: both(prompt, **pairs.fresh()))
    pairs.assert_released(producer)
    return tokens, error


def _transfers(judge: Judge, engines: list[Engine]) -> Iterator[tuple[str, float]]:
    for producer, consumer in itertools.permutations(engines, 2):
        both = functools.partial(pairs.disaggregate, producer, consumer)
        tokens, error = _exchange(judge, producer, consumer, both)
        yield f"{producer.name} to {consumer.name}, {tokens} tokens received", error


def _streams(judge: Judge, engines: list[Engine]) -> Iterator[tuple[str, float]]:
    """Each engine pushes to the next while it still computes."""
    for producer, consumer in zip(engines, [*engines[1:], engines[0]]):
        name, first = uuid.uuid4().hex, judge.prompts[0]
        params = pairs.prefill(producer, first, name)
        consumer.complete(first, params, request_id=name)
        where = producer, consumer, pairs.address(params)
        both = functools.partial(pairs.at_once, *where, lead=_LEAD_SECONDS)
        _, error = _exchange(judge, producer, consumer, both)
        writes = producer.counter("nixl_early_writes")
        yield (
            f"{producer.name} streams to {consumer.name}, {writes:.0f} early writes",
            error,
        )
        assert writes, "nothing was streamed"


def _reuses(judge: Judge, engines: list[Engine]) -> Iterator[tuple[str, float]]:
    writer, reader = engines
    before = writer.counter("aibrix_chunks_stored")
    yield f"{writer.name} writes", judge.worst(writer.complete)
    chunks = sum(len(prompt) // reuse.CHUNK for prompt in judge.prompts)
    stored = functools.partial(writer.counter, "aibrix_chunks_stored")
    wait_until(lambda: stored() - before >= chunks, "the store")
    with pairs.receiving(reader, tokens := chunks * reuse.CHUNK):
        error = judge.worst(reader.complete)
    assert not writer.counter("aibrix_errors") + reader.counter("aibrix_errors")
    yield f"{reader.name} reads, {tokens} tokens received", error


_EXCHANGES = {"pull": [_transfers], "push": [_transfers, _streams], "store": [_reuses]}


def run(
    trial: Trial, logs: Path, lengths: Sequence[int], args: Sequence[str]
) -> Iterator[str]:
    """Yields the lines of the report, and raises if the trial fails."""
    judge = Judge(trial.kind, trial.dtype, lengths)
    with contextlib.ExitStack() as stack:
        env = trial.env
        if trial.mode == "store":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            env = env | store.on_disk(folder, BLOCK_SIZE=reuse.CHUNK)
        engines = [
            stack.enter_context(_start(trial, text, judge, logs, args, env))
            for text in trial.engines
        ]
        for engine in engines:
            yield _describe(engine.wait())
            assert "--enforce-eager" in args or "CUDA graphs" in _describe(engine)

        errors = []
        exchanges = (each(judge, engines) for each in _EXCHANGES[trial.mode])
        for what, error in itertools.chain.from_iterable(exchanges):
            errors.append(error)
            yield f"{what}: off by {error:.4f}"
        if trial.kind == "mtp":
            drafted, accepted = (
                sum(each.counter(f"spec_decode_num_{what}_tokens") for each in engines)
                for what in ("draft", "accepted")
            )
            yield f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted"
            assert accepted, "the draft never guessed right"
        control = judge.error_of_a_wrong_block(engines[0].complete)
        yield f"a wrong block would be off by {control:.4f}; limit {trial.tolerance}"
        assert all(error < trial.tolerance for error in errors), "wrong answers"
        assert control > trial.tolerance, "the limit would let a wrong block pass"
