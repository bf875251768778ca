"""`enable_kv_checksum` across stages, with vLLM's kernels in Triton's interpreter.

Only the copy of the sums to the host, on a CUDA stream, is faked.
"""

from unittest.mock import Mock

import pytest
import torch

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from vllm.distributed.kv_transfer.kv_checksum import checksum
from vllm.distributed.kv_transfer.kv_checksum.scheduler import KVChecksumScheduler
from vllm.v1.worker.gpu import kv_connector as runner_hooks

modes = pytest.mark.parametrize("mode", ["pull", "push"])
CHECKED = {"checksum": True}


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """Whether each load was verified. One that cannot be compared was not."""
    monkeypatch.setattr(checksum, "kv_checksum_platform_supported", lambda: True)
    monkeypatch.setattr(runner_hooks, "current_stream", Mock())
    monkeypatch.setattr(torch.accelerator, "current_stream", Mock())
    monkeypatch.setattr(torch.Tensor, "record_stream", Mock())
    monkeypatch.setattr(
        runner_hooks,
        "KVChecksumCopy",
        lambda pending, *_: Mock(record=pending.enqueue_async_cpu_copy()),
    )
    verify, verdicts = KVChecksumScheduler._verify, []

    def watched(*args):
        verdicts.append(verify(*args))
        return verdicts[-1]

    monkeypatch.setattr(KVChecksumScheduler, "_verify", watched)
    return verdicts


@modes
@pytest.mark.parametrize("pattern", ["FFFF", "MF-F"])
def test_a_load_between_stages_is_verified(pair, verdicts, mode, pattern):
    engines = pair("2x2", "1x3:1,2,1", model=Model(pattern), mode=mode, **CHECKED)
    engines.assert_serves(new_prompt(40))
    assert verdicts == [True]


@modes
def test_a_stage_without_kv(pair, verdicts, mode):
    engines = pair("1x3:1,1,2", "1x2:3,1", model=Model("F-F-"), mode=mode, **CHECKED)
    engines.assert_serves(new_prompt(40))
    assert verdicts == [True]


@modes
def test_a_flipped_bit_is_caught(pair, vllm_log, mode):
    engines = pair("1x2", "2x3:1,2,1", model=Model("FFFF"), mode=mode, **CHECKED)
    prefilled = engines.prefill(new_prompt(40))
    block = prefilled.params["remote_block_ids"][0][0]
    cache = engines.producer.stage(1)[0].caches["model.layers.2.mixer"]
    cache.numpy().view("uint8")[block, 2, 17, 3] ^= 1
    engines.assert_failed(engines.decode(prefilled))
    assert "KV checksum mismatch" in vllm_log.text


def test_groups_chosen_for_the_stages_are_refused(start):
    with pytest.raises(ValueError, match="Set VLLM_PP_KV_CACHE_GROUPING=0"):
        start("1x2", Model("MMMF" * 4), regroup=True, **CHECKED)
