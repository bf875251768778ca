"""Behind the real router, a sick engine costs only the requests that reach it."""

import pytest

from testbed.faults.fleet import Fleet


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_two_producers_and_two_decoders(tmp_path, capsys, mode):
    report = Fleet(tmp_path, mode).run(2000)
    with capsys.disabled():
        print(f"\n{report}")
    assert report.violations == []
    assert report.outcomes["right", "calm"] >= 1900
    assert report.outcomes["right", "beside the fault"] > 50
    assert bool(report.early_writes) == (mode == "push")
    assert report.quarantines["freeze, producer"], "no transfer was hit"
