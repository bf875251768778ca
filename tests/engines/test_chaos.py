"""Whatever breaks, a request gets the right tokens or an error, and no block leaks."""

import pytest

from testbed.faults.chaos import FAULTS, Chaos

slow = pytest.mark.slow
FREEZE, PARTITION, KILL, *_ = (fault for fault in FAULTS if fault[1] == "producer")


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("mode", "runner", "count", "faults"),
    [
        pytest.param("pull", "cpu", 100, [FREEZE, PARTITION], id="short-pull"),
        pytest.param("push", "gpu", 100, [FREEZE, KILL], id="short-push"),
        pytest.param("pull", "gpu", 100, [FREEZE, KILL], id="gpu-pull", marks=slow),
        # Triton's interpreter is too slow for thousands of requests.
        pytest.param("pull", "cpu", 2000, FAULTS, id="full-pull", marks=slow),
        pytest.param("push", "cpu", 2000, FAULTS, id="full-push", marks=slow),
    ],
)
def test_chaos(tmp_path, capsys, mode, runner, count, faults):
    chaos = Chaos(tmp_path, mode, runner=runner)
    report = chaos.run(count, faults, replicas=faults == FAULTS)
    with capsys.disabled():
        print(f"\n{report}")
    assert report.violations == []
    assert report.outcomes["right", "calm"] > 0.75 * count
    assert report.outcomes["error", "in a window"]
    assert report.outcomes["right later", "calm"]
    assert bool(report.early_writes) == (mode == "push")
    if faults == FAULTS:
        assert report.preemptions and report.outcomes["error on retry", "calm"]
        assert min(report.habits[each] for each in [*chaos.habits, "to a replica"]) > 40
        assert mode == "pull" or report.preempted_prefills


class RetriesElsewhere(Chaos):
    """A decoder itself refuses to read a prefill twice, so another one must try."""

    def _client_of(self, route, rng):
        client = super()._client_of(route, rng)
        others = (each for each in self._sides["consumer"] if each is not route[1])
        client.retries_on = next(others, route[1])
        return client


@slow
@pytest.mark.parametrize(
    ("setting", "faults", "violation"),
    [
        ({"status_board": False}, [], "wrong on retry"),
        ({"kv_transfer_timeout": 3600}, [FREEZE], "no deadline ended a load"),
    ],
    ids=["confirmation", "deadline"],
)
def test_chaos_fails_without_a_guard(tmp_path, setting, faults, violation):
    """Each setting turns one guard off, and leaves the rest of the series in place."""
    chaos = RetriesElsewhere(tmp_path, "pull", extra=setting)
    report = chaos.run(150, faults, replicas=not faults)
    assert violation in str(report.violations)
