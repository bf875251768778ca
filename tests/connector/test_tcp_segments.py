"""UCX sends larger TCP segments, but none that a peer cannot receive."""

import os

from testbed.sim.model import Model
from testbed.sim.pair import Pair, new_prompt

TX = "UCX_TCP_TX_SEG_SIZE"


def test_the_default_fits_what_a_stock_peer_receives(start, start_process, monkeypatch):
    monkeypatch.delenv(TX, raising=False)
    seen, model = [], Model("FF", head_size=256)

    def watch(worker):
        initialize = worker.initialize_from_config
        worker.initialize_from_config = lambda configs: (
            initialize(configs) or seen.append(os.environ.get(TX))
        )

    ours = start("1x1", model, prepare=watch)
    assert seen == ["64k"], "the segments are small"
    # Each page is 256 KiB.
    stock = start_process("1x1", model, env={TX: "8k"})
    for engines in Pair(ours, stock), Pair(stock, ours):
        prefilled = engines.prefill(new_prompt(200))
        engines.assert_right(engines.decode(prefilled))
        engines.assert_drained()
    assert ours.stats["bytes_transferred"] >= 2 * 6 << 18
