"""What the engine says about settings that it cannot use."""

import os
import sys
import venv
from pathlib import Path
from unittest.mock import patch

import numpy
import pytest

from testbed.sim.engine import sleep_mode
from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK
from testbed.sim.worker import Worker
from testbed.store import objects as store
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"L2_CACHE_BACKEND": ""}, "no cache to use"),
        ({"L2_CACHE_BACKEND": "hpkv"}, "one of: INFINISTORE, SHFS"),
        ({"L2_CACHE_FORMAT": 3}, "one of: 2, 1"),
        ({"SHFS_CAPACITY_GB": "1TB"}, "CAPACITY_GB is '1TB'. Set it to a number"),
        ({"SHFS_CAPACITY_GB": 1, "L2_CACHE_FORMAT": 1}, "Format 1 keeps to no limit"),
        ({"L1_CACHE_ENABLED": 1, "L1_CACHE_CAPACITY_GB": 1e-9}, "CAPACITY_GB allows"),
        ({"extra": {"staging_bytes": 10}}, "Set staging_bytes"),
        ({"extra": {"kv_transfer_timeout": "soon"}}, "timeout .* positive number"),
        ({"extra": {"sync_load_budget_bytes": 1}}, "Remove sync_load_budget_bytes"),
        ({"model": Model("MF"), "enable_prefix_caching": False}, "--enable-prefix-c"),
    ],
)
def test_refusals(start, options, says):
    with pytest.raises(ValueError, match=says):
        start("1x1", **options)


def test_variables_that_are_not_honoured(start, vllm_log):
    start(
        "1x1",
        L2_CACHE_COMPRESSION="zstd",
        L2_CACHE_INGESTION_TYPE="hot",
        L1_CACHE_EVICTION_POLICY="lru",
        L2_CACHE_BAKEND="shfs",
    )
    names = ["L2_CACHE_BAKEND", "L2_CACHE_COMPRESSION", "L2_CACHE_INGESTION_TYPE"]
    listed = ", ".join(store.PREFIX + name for name in names)
    assert f"does not honour {listed}." in vllm_log.text


def test_a_node_with_other_variables(start):
    """The workers are made before the scheduler, which then finds another value."""

    def change_after_the_workers(worker):
        def warm_up():
            Worker.compile_or_warm_up_model(worker)
            os.environ[store.PREFIX + "L2_CACHE_NAMESPACE"] = "other"

        worker.compile_or_warm_up_model = warm_up

    with pytest.raises(ValueError, match="Give all nodes the same"):
        start("1x2", prepare=change_after_the_workers)


def test_a_missing_package(start, tmp_path):
    venv.create(tmp_path / "bare")
    env = {"VLLM_AIBRIX_PYTHON": str(tmp_path / "bare/bin/python")}
    with pytest.raises(ImportError, match="pip install blake3 msgspec numpy xxhash"):
        start("1x1", env=env)
    start("1x1", env=env, L1_CACHE_ENABLED=1, L2_CACHE_BACKEND="").serve([5] * 100)


def python_with(folder, *packages):
    """A Python that has only these of this one's packages."""
    venv.create(folder)
    (site,) = folder.glob("lib/*/site-packages")
    for package in packages:
        for path in Path(numpy.__file__).parents[1].glob(f"{package}*"):
            (site / path.name).symlink_to(path)
    return {"VLLM_AIBRIX_PYTHON": str(folder / "bin/python")}


def test_a_folder_needs_neither_aibrix_nor_torch(start, folder, tmp_path):
    env = python_with(tmp_path / "small", "blake3", "msgspec", "numpy", "xxhash")
    engine, prompt = start("1x2", env=env), new_prompt(CHUNK + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, CHUNK]
    assert [path.name for path in folder.glob("*/")] == ["aibrix_vllm2"]


def test_only_format_1_works_without_xxhash(start, folder, tmp_path):
    env = python_with(tmp_path / "older", "blake3", "msgspec", "numpy")
    with pytest.raises(ImportError, match="pip install xxhash"):
        start("1x1", env=env)
    engine, prompt = start("1x2", env=env, L2_CACHE_FORMAT=1), new_prompt(CHUNK + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, CHUNK]
    assert [path.name for path in folder.glob("*/")] == ["aibrix_vllm1"]


def test_the_engine_itself_never_imports_aibrix(start):
    start("1x1").serve(new_prompt(CHUNK + 1))
    assert not {"aibrix_kvcache", "infinistore"} & sys.modules.keys()


def test_a_device_that_cannot_copy(start):
    start("1x1")
    with (
        patch.dict(DeviceRuntimeFactory._registry, clear=True),
        pytest.raises(RuntimeError, match="cannot copy KV from this cpu device"),
    ):
        start("1x1")


def test_a_process_checkpoint_is_refused(start):
    with (
        sleep_mode(),
        pytest.raises(ValueError, match="Remove --checkpoint-prepare-on-startup"),
    ):
        start("1x2", enable_sleep_mode=True, checkpoint_prepare_on_startup=True)


def test_a_key_of_aibrixs_own_connector_is_ignored(start):
    engine, prompt = start("1x1", extra={"split_threshold": 8}), new_prompt(CHUNK + 1)
    assert [engine.serve(prompt) for _ in range(2)] == [0, CHUNK]


def test_a_namespace_stays_text(start, folder):
    start("1x1", L2_CACHE_NAMESPACE="../Team ü").serve(new_prompt(CHUNK + 1))
    assert [path.name for path in folder.glob("*/")] == ["..%2Fteam%20%C3%BC_vllm2"]
    assert list(folder.parent.iterdir()) == [folder]


def test_tokens_beyond_the_limit_are_left_out(start, folder):
    engine, prompt = start("1x1", MAX_SEQ_LEN=2 * CHUNK + 5), new_prompt(5 * CHUNK)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 2 * CHUNK]
    assert len(store.published(folder)) == 2
