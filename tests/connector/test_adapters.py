"""A LoRA adapter counts by its content, and not by its name and path."""

from unittest.mock import Mock

import pytest

from testbed.sim.engine import run_until
from testbed.sim.model import BLOCK_SIZE
from testbed.sim.pair import new_prompt
from tests.connector.store.checkpoints import weights
from vllm.lora.request import LoRARequest

WHOLE = 3 * BLOCK_SIZE
LORA = {"enable_lora": True, "max_loras": 2}


@pytest.fixture
def engine(start):
    return start("1x1", role=None, **LORA)


def load(engine, folder, changed, number=1, name="sql", inplace=False):
    lora = LoRARequest(name, number, str(weights(folder, changed)), None, inplace)
    engine.core.add_lora(lora)
    return LoRARequest(name, number, str(folder))


def cached(engine, lora, prompt=tuple(range(1, WHOLE + 2))):
    reply = engine.submit(prompt, lora_request=lora)
    run_until(lambda: reply.finish_reason, engine)
    return engine.executor.first_computed[reply.id]


@pytest.mark.parametrize("how", ["new id", "in place"])
def test_an_adapter_that_is_loaded_again(engine, tmp_path, how):
    def reload(changed, number):
        number = 1 if how == "in place" else number
        return load(engine, tmp_path, changed, number, inplace=how == "in place")

    first = load(engine, tmp_path, None)
    assert [cached(engine, first), cached(engine, first)] == [0, WHOLE]
    second = reload(7, 2)
    assert cached(engine, second) == 0, "it got the old adapter's KV"
    assert cached(engine, second) == cached(engine, reload(7, 3)) == WHOLE
    assert cached(engine, reload(None, 4)) == WHOLE


def test_a_request_whose_adapter_is_replaced_under_it_caches_nothing(start, tmp_path):
    engine = start("1x1", role=None, max_num_batched_tokens=BLOCK_SIZE, **LORA)
    lora, prompt = load(engine, tmp_path, None), new_prompt(WHOLE + 1)
    reply = engine.submit(prompt, lora_request=lora)
    engine.step()
    load(engine, tmp_path, 7, inplace=True)
    run_until(lambda: reply.finish_reason, engine)
    assert cached(engine, lora, prompt) == 0
    assert (
        cached(engine, load(engine, tmp_path, None, inplace=True), prompt) == BLOCK_SIZE
    )


def test_a_request_whose_adapter_is_removed_under_it_caches_no_more(start, tmp_path):
    """The workers read the files again for its next step, and they have changed."""
    engine = start("1x1", role=None, max_num_batched_tokens=BLOCK_SIZE, **LORA)
    lora, prompt = load(engine, tmp_path, None), new_prompt(WHOLE + 1)
    reply = engine.submit(prompt, lora_request=lora)
    engine.step()
    engine.core.remove_lora(lora.lora_int_id)
    weights(tmp_path, changed=7)
    run_until(lambda: reply.finish_reason, engine)
    assert cached(engine, load(engine, tmp_path, None), prompt) == BLOCK_SIZE


def test_files_count_only_when_the_workers_may_read_them_again(engine, tmp_path):
    lora = load(engine, folder := tmp_path / "sql", None)
    cached(engine, lora)
    weights(folder, changed=7)
    assert cached(engine, lora) == WHOLE
    # The workers keep two, so this one is evicted.
    for number in 2, 3:
        load(engine, tmp_path / "other", None, number, f"other {number}")
    assert [cached(engine, lora), cached(engine, lora)] == [0, 0]


def test_an_adapter_that_is_first_named_by_a_request(engine, tmp_path):
    def hits(number):
        lora = LoRARequest("sql", number, str(tmp_path))
        return [cached(engine, lora), cached(engine, lora)]

    weights(tmp_path)
    assert hits(1) == [0, WHOLE]
    weights(tmp_path, changed=7)
    assert hits(2) == [0, WHOLE]


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_the_two_engines_adapters(pair, tmp_path, mode):
    engines = pair("1x1", "1x1", mode=mode, **LORA)

    def decode(given, asked):
        prefilled = engines.prefill(new_prompt(100), lora_request=given)
        params = prefilled.params
        return engines.consumer.submit(prefilled.prompt, params, lora_request=asked)

    given = load(engines.producer, tmp_path / "a", None)
    copy = load(engines.consumer, tmp_path / "b", None, 2, "another name")
    engines.assert_transferred(decode(given, copy))
    engines.assert_computed(decode(given, load(engines.consumer, tmp_path / "a", 7)))
    engines.assert_computed(decode(given, None))
    engines.assert_computed(decode(None, copy))
    unread = LoRARequest("gone", 9, str(tmp_path / "gone"))
    engines.assert_computed(decode(unread, unread))
    engines.assert_drained()


def test_files_that_cannot_be_looked_at_for_a_moment(engine, tmp_path, monkeypatch):
    from vllm.v1.core import adapter_contents

    lora = LoRARequest("sql", 1, str(weights(tmp_path)))
    cached(engine, lora)
    with monkeypatch.context() as patch:
        patch.setattr(adapter_contents, "modification_times", Mock(side_effect=OSError))
        assert cached(engine, lora) == 0
    assert cached(engine, lora) == WHOLE
