"""Runs one case, with prompts from one token to several blocks."""

import contextlib
import json
import logging
import random
import tempfile
from collections.abc import Callable
from typing import Any
from unittest.mock import Mock

from msgspec import msgpack

import stagewise_testbed
from testbed.families import sizes
from testbed.families.case import Case, Outcome
from testbed.families.defaults import family_named, register_nemotron_nas
from testbed.families.model import FamilyModel, model_of
from testbed.families.shapes import FAMILIES
from testbed.layout import Layout
from testbed.sim import model as toy
from testbed.sim.engine import Reply, SimEngine, run_until
from testbed.sim.pair import Pair, new_prompt
from testbed.store import objects as store
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import (
    base_scheduler,
    base_worker,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

# The second token is the first that is computed from what the decoder itself wrote.
_NEW_TOKENS = 2
# Above the windows of Gemma and gpt-oss.
_LONG = 1100
_MEMORY = 1 << 30
_SIDES = ("prefill", "decode")


class _Ended(Exception):
    """Its argument is the outcome."""


class _Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.seen: list[str] = []
        logging.getLogger("vllm").handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        self.seen.append(str(error or record.getMessage()))


def prepare() -> None:
    """Once in a process: the caches are in host memory, and NIXL must be told so."""
    stagewise_testbed.calm_nixl()
    register_nemotron_nas()
    host = Mock(wraps=current_platform, device_type="cpu", discover_numa_topology=list)
    base_worker.current_platform = base_scheduler.current_platform = host
    llama = FamilyModel(FAMILIES["Llama 3 70B"])
    with SimEngine(llama, "1x1", role=None, memory=_MEMORY) as engine:
        _judge(engine.submit(new_prompt(9), max_tokens=_NEW_TOKENS), engine)


def _options(case: Case, side: str) -> dict[str, Any]:
    """The settings as `SimEngine` takes them. vLLM's own parser reads the flags."""
    settings = [each.removeprefix(f"{side}:") for each in case.settings]
    settings = [each for each in settings if not each.startswith(_SIDES)]
    flags = [each for each in settings if each.startswith("-")]
    values = dict(each.split("=") for each in settings if each not in flags)
    options = {
        "env": {name: text for name, text in values.items() if name.isupper()},
        "extra": {n: json.loads(text) for n, text in values.items() if n.islower()},
    }
    if flags:
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        usual, given = vars(parser.parse_args([])), vars(parser.parse_args(flags))
        options |= {name: v for name, v in given.items() if v != usual[name]}
    # The simulated executor guesses its drafts under async scheduling only.
    return options | {
        "memory": _MEMORY,
        "async_scheduling": "speculative_config" in options,
    }


def _layout(case: Case, side: str) -> str:
    grid, _, partition = getattr(case, side).partition(":")
    if not partition:
        return str(grid)
    given = sum(int(count) for count in partition.split(",") if count != "*")
    rest = model_of(case).num_layers - given
    return f"{grid}:{partition.replace('*', str(rest))}"


def _start(new: Callable[..., SimEngine], case: Case, side: str, **more: Any) -> Any:
    options = _options(case, side)
    options["env"] |= more.pop("env", {})
    try:
        return new(model_of(case), _layout(case, side), **options | more)
    except (NotImplementedError, ValueError) as error:
        raise _Ended(Outcome("start-up", str(error))) from None


def _new_tokens(engine: SimEngine) -> int:
    """The checksums cannot take a recurrent state back to the last accepted draft."""
    has_state = engine.scheduler.kv_cache_config.has_mamba_layers
    return 1 if has_state and engine.config.speculative_config else _NEW_TOKENS


def _judge(reply: Reply, *engines: SimEngine, errors: Any = ()) -> int:
    """How many of the prompt's tokens the last engine did not compute."""
    run_until(lambda: reply.finish_reason, *engines, seconds=120)
    if reply.finish_reason == "error":
        raise _Ended(Outcome("request", errors[0]))
    if reply.tokens != toy.answer(reply.prompt, _new_tokens(engines[-1])):
        layers = {n for e in engines for w in e.workers for n in w.wrong_layers}
        where = f"{len(reply.prompt)} tokens at {engines[-1].layout}: {sorted(layers)}"
        raise _Ended(Outcome("wrong", where))
    return engines[-1].executor.first_computed[reply.id]


def _largest_block(*engines: SimEngine) -> int:
    groups = (g for e in engines for g in e.scheduler.kv_cache_config.kv_cache_groups)
    return min(max(group.block_size for group in groups), 4500)


def _paired(case: Case) -> Outcome:
    producer = _start(SimEngine, case, "prefill", mode=case.mode, role="kv_producer")
    consumer = _start(SimEngine, case, "decode", mode=case.mode, role="kv_consumer")
    pair, errors = Pair(producer, consumer), _Errors().seen
    block = _largest_block(producer, consumer)
    prompts = [new_prompt(n) for n in (1, 20, block, max(2 * block + 37, _LONG))]
    # Both engines have the start of this one in their prefix caches.
    prompts.append(new_prompt(len(prompts[-1]) + block + 5, start=prompts[-1]))
    for prompt in prompts:
        reply = pair.decode(pair.prefill(prompt), _new_tokens(consumer))
        loaded = _judge(reply, producer, consumer, errors=errors)
        assert loaded == len(prompt) - 1, f"{loaded} of {len(prompt)} tokens came"
    pair.assert_drained()
    return Outcome("works")


def _stored(case: Case, folder: str) -> Outcome:
    from testbed.sim.store import StoreEngine

    env = store.on_disk(folder, BLOCK_SIZE=256)
    options = {"env": env, "extra": {"staging_bytes": 400 << 20}}
    prompt, loaded = None, []
    for side in _SIDES:
        with _start(StoreEngine, case, side, **options) as engine:
            prompt = prompt or new_prompt(max(2 * _largest_block(engine) + 37, _LONG))
            loaded.append(_judge(engine.submit(prompt, max_tokens=_NEW_TOKENS), engine))
            engine.settle()
            assert not engine.count("errors")
            has_state = engine.scheduler.kv_cache_config.has_mamba_layers
    return (
        Outcome("works") if loaded[1] else Outcome("missed", "not shared" * has_state)
    )


def _described(case: Case, folder: str) -> Outcome:
    """What the prefill engine tells a NIXL peer of its layers, and how it names them
    in the store."""
    from testbed.sim.store import StoreEngine

    (worker,) = _start(SimEngine, case, "prefill", role="kv_producer").workers
    payload = worker.connector.get_handshake_metadata()
    told = msgpack.decode(payload.agent_metadata_bytes)
    options = {"env": store.on_disk(folder), "extra": {"staging_bytes": 400 << 20}}
    with _start(StoreEngine, case, "prefill", **options) as engine:
        scopes = {scope.digests[0].hex() for scope in engine.manager._scopes.values()}
    handshake = told["page_encodings"], told.get("value_formats")
    return Outcome("works", json.dumps([handshake, sorted(scopes)]))


def _sized(case: Case, _: str) -> Outcome:
    family, tp = family_named(case.family), Layout.parse(case.decode).tp
    return Outcome("works", json.dumps(sizes.measure(family, tp, "auto")))


def run(case: Case) -> Outcome:
    random.seed(repr(case))
    with contextlib.ExitStack() as stack:
        try:
            trials = {"store": _stored, "describe": _described, "sizes": _sized}
            if trial := trials.get(case.mode):
                return trial(case, stack.enter_context(tempfile.TemporaryDirectory()))
            return _paired(case)
        except _Ended as end:
            return end.args[0]
