"""Which RDMA card a GPU gets, from a folder shaped like /sys/class/infiniband."""

import pytest

from testbed.store import objects as store
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix.store_client import (
    rdma,
    settings,
)

CARDS = {
    "mlx5_0": ("1: DOWN", "InfiniBand"),
    "mlx5_1": ("4: ACTIVE", "Ethernet"),
    "mlx5_2": ("4: ACTIVE", "InfiniBand"),
    "mlx5_10": ("4: ACTIVE", "InfiniBand"),
}


@pytest.fixture
def choose(tmp_path):
    for name, (state, layer) in CARDS.items():
        (port := tmp_path / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "link_layer").write_text(f"{layer}\n")

    def choose(**values):
        env = store.variables(**{f"INFINISTORE_{k}": v for k, v in values.items()})
        given = settings.read_settings(env)
        return [rdma.rdma_device(given, gpu, tmp_path)[0] for gpu in range(3)]

    return choose


def test_active_cards_of_the_link_type_by_number(choose):
    assert choose(LINK_TYPE="IB") == ["mlx5_2", "mlx5_10", "mlx5_2"]
    assert choose() == ["mlx5_1"] * 3


def test_a_users_list_is_taken_as_it_is(choose):
    assert choose(VISIBLE_DEV_LIST="mlx5_10,mlx5_0:3") == [
        "mlx5_10",
        "mlx5_0",
        "mlx5_10",
    ]


def test_no_card_fits(choose):
    with pytest.raises(
        OSError, match="no active IB .*mlx5_0 has no port 2, mlx5_1 has"
    ):
        choose(LINK_TYPE="IB", IB_PORT=2)
