"""Each TP group decides about custom all-reduce together, from its own GPUs."""

import psutil
import pytest

from testbed.p2p import Cluster

checks = pytest.mark.parametrize("probe", [None, "works"], ids=["driver", "probe"])


@checks
def test_only_the_group_with_a_broken_link_is_off(tmp_path, probe):
    """Report D's layout: TP2 x PP8 on two nodes."""
    broken = [(1, 6, 7), (1, 7, 6)]
    cluster = Cluster(tmp_path, [range(8)] * 2, 2, broken, probe)
    assert cluster.start() == ["on"] * 7 + ["off"], "a broken link is missed"
    assert [len(each["pairs"]) for each in cluster.probes] == [2] * 8 * bool(probe)


def test_a_node_whose_probe_stalls_holds_nobody_up(tmp_path):
    """Report D: the second node is shut down while its probe runs."""
    cluster = Cluster(tmp_path, [range(8)] * 2, 2, [], "works", lost_node=1)
    assert cluster.start() == ["on"] * 4


@checks
@pytest.mark.parametrize("link", [(1, 0), (2, 3), (3, 0)])
def test_any_one_way_fault_turns_all_ranks_off(tmp_path, probe, link):
    assert Cluster(tmp_path, [range(4)], 4, [(0, *link)], probe).start() == ["off"]


@checks
def test_physical_gpus_are_checked(tmp_path, probe):
    cluster = Cluster(tmp_path, [[5, 2, 1, 0]], 2, [(0, 2, 5)], probe)
    assert cluster.start() == ["off", "on"]


@checks
def test_a_group_that_straddles_nodes_holds_nobody_up(tmp_path, probe):
    assert Cluster(tmp_path, [range(3)] * 2, 2, [], probe).start() == [
        "on",
        "off",
        "on",
    ]


@pytest.mark.parametrize("shared", [True, False])
def test_the_cache_holds_for_these_gpus_and_this_driver(tmp_path, shared):
    cluster = Cluster(tmp_path, [range(2)] * 2, 2, [(1, 0, 1)], "works", shared)
    for probes in (2, 0):
        assert cluster.start() == ["on", "off"]
        assert len(cluster.probes) == probes
    cluster.driver, cluster.broken = "590.2", []
    assert cluster.start() == ["on", "on"]


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"p2p": true}'])
def test_an_unreadable_cache_is_ignored(tmp_path, content):
    cluster = Cluster(tmp_path, [range(2)], 2, [(0, 0, 1)], "works")
    cluster.start()
    (file,) = (tmp_path / "cache0").iterdir()
    file.write_bytes(content)
    assert cluster.start() == ["off"]
    assert len(cluster.probes) == 1


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache0").write_text("a file, not a folder")
    assert Cluster(tmp_path, [range(2)], 2, [], "works").start() == ["on"]


def test_a_probe_that_hangs_is_ended_and_not_remembered(tmp_path):
    cluster = Cluster(tmp_path, [range(2)], 2, [], "hangs")
    assert cluster.start() == ["off"]
    assert "VLLM_P2P_CHECK_TIMEOUT_SECONDS" in cluster.warnings
    assert not psutil.pid_exists(cluster.probes[0]["child"])
    cluster.probe = "works"
    assert cluster.start() == ["on"]


@pytest.mark.slow
def test_the_real_probe_fails_here_for_want_of_a_gpu(tmp_path):
    cluster = Cluster(tmp_path, [range(2)], 2, [], "real")
    assert cluster.start() == ["off"]
    assert "the probe exited with 1" in cluster.warnings
