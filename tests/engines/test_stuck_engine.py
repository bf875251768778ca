"""A full engine with stuck blocks can be paused and stopped, and explains refusals."""

import psutil
import pytest
import requests

from testbed.engines.servers import wait_until
from testbed.judges import pairs


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_an_operators_day(launch, mode):
    extra = {"kv_connector_extra_config": {"kv_transfer_timeout": 3}}
    args = ["--num-gpu-blocks-override=14", "--max-model-len=320"]
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    args += ["--shutdown-timeout=60"]
    decoder = launch("1x2", mode=mode, connector=extra, args=args, env=env)
    producer = launch("1x1", mode=mode).wait()
    pairs.disaggregate(producer, decoder.wait(), [5] * 10)
    params = pairs.prefill(producer, [6] * 250)
    for process in psutil.Process(producer.process.pid).children(recursive=True):
        process.suspend()
    with pytest.raises(requests.HTTPError):
        decoder.complete([6] * 250, params)
    wait_until(lambda: decoder.metric("nixl_stuck_peers") == 1, "the gauge")
    assert "kv_transfer.stuck_peers --engine" in decoder.log

    with pytest.raises(requests.HTTPError, match="503") as error:
        decoder.complete([7] * 250)
    assert "(no_room)" in error.value.response.text

    for refused in ("pause?clear_cache=true", "sleep?level=1"):
        with pytest.raises(requests.HTTPError) as error:
            decoder.develop(refused)
        assert "8 KV cache blocks are in quarantine" in error.value.response.text
        decoder.complete([7] * 10)
    for path in ("pause?mode=wait&clear_cache=false", "resume", "sleep?level=0"):
        decoder.develop(path)
    decoder.develop("wake_up")
    decoder.complete([7] * 10)

    decoder.process.terminate()
    decoder.process.wait(30)
    assert "request processing complete" in decoder.log
