"""What a peer without these patches cannot do is refused, with a cure."""

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt


def refusal(engines, vllm_log, field):
    engines.producer.leave_out_of_handshake(field)
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    return vllm_log.text


def test_a_push_producer_needs_tp_sizes_that_divide(pair, vllm_log):
    engines = pair("2x1", "3x1", model=Model("FF", kv_heads=6), mode="push", ids=True)
    log = refusal(engines, vllm_log, "capabilities")
    assert "neither divides the other. Use TP 3" in log, "the log gives no cure"


def test_its_blocks_are_not_cut(pair, vllm_log):
    engines = pair("1x1", "1x1", {"block_size": 64}, {"block_size": 48})
    log = refusal(engines, vllm_log, "group_block_sizes")
    assert "Pass --block-size=64 to both engines" in log, "the log gives no cure"


def test_nor_are_its_groups_paired_by_different_factors(pair, vllm_log):
    engines = pair("4x1", "1x1", model=Model("SF", kv_heads=1, window_heads=4))
    log = refusal(engines, vllm_log, "group_block_sizes")
    assert "Pass --disable-hybrid-kv-cache-manager" in log, "the log gives no cure"


def test_nor_is_a_page_that_is_not_stored_by_row(pair, vllm_log):
    model = Model("FF", backend="CPU_ATTN", by_column=True)
    engines = pair("1x1", "1x1", d={"block_size": 64}, model=model)
    log = refusal(engines, vllm_log, "group_block_sizes")
    assert "is not stored row by row. Pass --block-size=64" in log
