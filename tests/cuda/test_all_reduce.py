"""Each TP group's all-reduce is chosen by the links between its own GPUs."""

import os
import re

import pytest

from testbed import cuda
from testbed.engines.servers import StartError
from testbed.engines.two_hosts import RAY
from testbed.judges import pairs
from testbed.setup import sandbox

pytestmark = pytest.mark.slow
PCIE = "--worker-cls=fake_gpu.workers.PcieWorker"
USE_PCIE = {"VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "1"}


def assert_right(engine):
    case = engine.wait().model.cases[3]
    assert pairs.is_right(engine.complete(case.prompt), case)


def test_the_probe_finds_a_link_that_the_driver_vouches_for(
    across, monkeypatch, tmp_path
):
    """On Ray, with a stage on each host. The second host's link loses what is sent."""
    for name, value in cuda.environment(os.environ).items():
        monkeypatch.setenv(name, value)
    for name in sandbox.ON_A_CPU:
        monkeypatch.delenv(name)
    # The shared cache may hold an earlier run's result, and then nothing is probed.
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    engine = across(
        "2x2",
        gpus=2,
        role=None,
        runner="fake-cuda",
        args=RAY,
        env={"VLLM_SKIP_P2P_CHECK": "0"},
        own={"FAKE_CUDA_BROKEN_LINKS": "3", "CUDA_VISIBLE_DEVICES": "3,2"},
    )
    assert_right(engine)
    assert engine.log.count("Probing P2P access") == 2
    assert engine.log.count("lacks GPU P2P capability") == 2
    used = re.findall(r"Using (\[.*?\]) all-reduce backends.*?'tp", engine.log)
    assert "['CUSTOM', 'PYNCCL']" in used


def test_flashinfers_pcie_all_reduce(serve):
    """GPUs 0 and 1 have no peers, and are not the engine's."""
    env = USE_PCIE | {"FAKE_CUDA_NO_PEERS": "0,1"}
    engine = serve("2x1", "5,4,1,0", PCIE, role=None, env=env)
    assert_right(engine)
    assert engine.log.count("Testbed PCIe all-reduce: True") == 2


def test_flashinfers_pcie_all_reduce_on_a_second_stage_without_peers(serve):
    env = USE_PCIE | {"FAKE_CUDA_NO_PEERS": "1"}
    with pytest.raises(StartError, match="requires CUDA peer access"):
        serve("2x2", "5,4,1,0", PCIE, role=None, env=env).wait()
