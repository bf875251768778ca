"""An engine whose step has failed ends, though NCCL's teardown never returns."""

import pytest

FAILING = "--worker-cls=fake_gpu.workers.FailingWorker"


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "transport"), [(0, "nccl"), (1, "auto")])
def test_a_teardown_that_hangs(assert_ends, serve, rank, transport):
    env = {"FAKE_NCCL_TEARDOWN_HANGS": "1", "VLLM_PP_TRANSPORT": transport}
    assert_ends(serve("1x2", "0,1", FAILING, role=None, env=env), rank)
