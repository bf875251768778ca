"""An engine that only waits for a decoder to read its KV leaves the CPU alone."""

import queue
import threading
from collections import deque
from types import SimpleNamespace
from unittest.mock import patch

from testbed.sim.pair import new_prompt
from vllm.v1.engine import core


def waits(engine, **state):
    """What the core's loop waits on its input queue after one step, if anything."""
    loop = SimpleNamespace(
        step_fn=lambda: (engine.step(), False),
        post_step=engine.core.post_step,
        scheduler=engine.scheduler,
        batch_queue=engine.core.batch_queue,
        input_queue=queue.Queue(),
        engines_running=False,
        _deferred_inputs=deque(),
    )
    vars(loop).update(state)
    loop.input_queue.not_empty = threading.Condition(loop.input_queue.mutex)
    with patch.object(loop.input_queue.not_empty, "wait") as wait:
        core.EngineCoreProc._process_engine_step(loop)
    return [call.args[0] for call in wait.call_args_list]


def test_a_producer_rests_until_its_kv_is_read(pair):
    engines = pair("1x2", "1x1", {"role": "kv_producer"})
    producer = engines.producer
    prefill = engines.prefill(new_prompt(100))
    producer.step()
    assert waits(producer) == [0.01], "it spins"
    assert not waits(producer, engines_running=True)
    (inputs := queue.Queue()).put("a request")
    assert not waits(producer, input_queue=inputs)
    other = producer.submit(new_prompt(40), max_tokens=20)
    assert not waits(producer)
    producer.abort(other)
    engines.assert_transferred(engines.decode(prefill))
    engines.assert_released(prefill)
    assert not waits(producer)


def test_a_push_producer_keeps_stepping(pair):
    engines = pair("1x1", "1x1", mode="push")
    prefill = engines.prefill(new_prompt(100))
    assert not waits(engines.producer) + waits(engines.producer)
    engines.assert_transferred(engines.decode(prefill))
