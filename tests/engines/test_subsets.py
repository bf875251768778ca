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
    producer = launch("1x2", role="kv_producer", tree=tree)
    consumer = launch("1x3", role="kv_consumer", tree=tree, args=decode_args)
    pairs.assert_pair_works(producer.wait(), consumer.wait())
