"""An engine with only the last patch of a track, and what that requires, serves."""

import pytest

from testbed.judges import pairs
from testbed.setup import trees


@pytest.mark.slow
@pytest.mark.parametrize(
    ("track", "decode_args"),
    [("stages", []), ("layouts", ["--block-size=96"]), ("faults", ["--block-size=96"])],
)
def test_stages_on_both_sides(launch, track, decode_args):
    patches = trees.series().patches
    *_, last = (p.name for p in patches if p.message.fields["Track"] == track)
    tree = trees.patched_tree(only=[last])
    # The CPU runner has no async scheduling, so with stages it needs pp-decode-cadence.
    how = {"tree": tree, "runner": "gpu"}
    producer = launch("1x2", role="kv_producer", **how)
    consumer = launch("1x3", role="kv_consumer", args=decode_args, **how)
    pairs.assert_pair_works(producer.wait(), consumer.wait())
