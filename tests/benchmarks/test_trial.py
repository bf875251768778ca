"""Each benchmark runs, at a tiny size. No time is judged."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from testbed.setup.cache import CHECKOUT

slow = pytest.mark.slow


def bench(*args):
    command = [sys.executable, "-m", "benchmarks", *args]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


@pytest.mark.parametrize(
    "name, measure",
    [
        ("transfer", "Transfer beside raw NIXL"),
        pytest.param("large_models", "Transfer beside raw NIXL", marks=slow),
        pytest.param("streaming", "Wait after the prefill", marks=slow),
        pytest.param("overlap", "A lone prompt in smaller chunks", marks=slow),
        pytest.param("planning", "Planning a long prompt", marks=slow),
        pytest.param("serving", "Throughput", marks=slow),
        pytest.param("confirmation", "Time to first token, read confirmed", marks=slow),
        pytest.param("hit_rate", "Prefix hits with runs of blocks", marks=slow),
        pytest.param("handshake", "Agents loaded", marks=slow),
        pytest.param("steps", "Connector time a step, 20 in flight", marks=slow),
        pytest.param("input_proof", "To check a proof", marks=slow),
        pytest.param("store", "Store load across layouts", marks=slow),
        pytest.param("warm_prompt", "Time to first token from the store", marks=slow),
        pytest.param("grouping", "KV capacity in decode, best case", marks=slow),
    ],
)
def test_a_trial_gives_a_table_json_and_a_chart(tmp_path, monkeypatch, name, measure):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tools"))
    done = bench(name, "--trial", "--out", tmp_path)
    assert done.returncode == 0, (tmp_path / f"{name}.log").read_text()[-4000:]
    document = json.loads((tmp_path / "results.json").read_text())
    assert document["trial"] and document["machine"]["cores"]
    rows = [row for row in document["results"] if row["measure"] == measure]
    assert rows and f"| {measure} " in done.stdout
    for row in rows:
        assert 0 < row["interval"][0] <= row["ratio"] <= row["interval"][1]
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")


def test_an_unknown_name(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tools"))
    done = bench("transfers")
    assert done.returncode == 2
    assert "no benchmark 'transfers'. Choose from: serving," in done.stderr


@slow
def test_a_run_is_resumed(tmp_path, monkeypatch):
    def samples(*args):
        assert bench("input_proof", "--trial", "--out", tmp_path, *args).returncode == 0
        return json.loads((tmp_path / "results.json").read_text())["results"]

    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tools"))
    first = samples()
    assert samples("--resume") == first != samples()
