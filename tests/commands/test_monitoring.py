"""Prometheus's own tool evaluates the alerts, and parses the dashboard's queries."""

import json
import subprocess

import pytest
import yaml

from testbed import monitoring

ALERTS = monitoring.FOLDER / "alerts.yaml"
FAILURES, ERRORS = "nixl_failures_total", "aibrix_errors_total"
STUCK, HELD = "nixl_stuck_peers", "nixl_quarantined_blocks"
EXPIRED = "nixl_num_kv_expired_reqs_total"
MISSES, HITS = "aibrix_chunk_misses_total", "aibrix_chunk_hits_total"


def traffic(received, computed, generated, **more):
    """Each minute an engine answers one request, with so many tokens."""
    counts = {"external_kv_transfer": received, "local_compute": computed}
    counts["local_cache_hit"] = 9000
    name = 'prompt_tokens_by_source_total,source="{}"'
    return {
        **{name.format(source): f"0+{count}x90" for source, count in counts.items()},
        "generation_tokens_total": f"0+{generated}x90",
        "request_success_total": "0+1x90",
        **more,
    }


WITH_NIXL = {EXPIRED: "0x90"}
# Each metric's values, minute by minute, and the alert that fires at minute 90.
CASES = [
    ({FAILURES: "_x88 1 1 1"}, "KVTransfersFail"),
    ({FAILURES: "1x85 2x5"}, "KVTransfersFail"),
    ({FAILURES: "_x60 1x30"}, None),
    ({STUCK: "1x90", HELD: "9x90"}, "KVPeerIsStuck"),
    ({STUCK: "0x87 1x3", HELD: "0x87 9x3"}, None),
    ({STUCK: "0x90", HELD: "9x90"}, "KVQuarantineLasts"),
    ({EXPIRED: "0+1x90"}, "KVLeasesExpire"),
    ({EXPIRED: "0x85 1x5"}, None),
    (traffic(0, 500, 40, **WITH_NIXL), "KVIsNotTransferred"),
    (traffic(499, 1, 40, **WITH_NIXL), None),
    (traffic(0, 500, 1, **WITH_NIXL), None),
    (traffic(0, 500, 40), None),
    ({ERRORS: "_x88 1 1 1"}, "KVStoreFails"),
    ({ERRORS: "0+1x90"}, "KVStoreFails"),
    ({ERRORS: "5x90"}, None),
    ({MISSES: "0+50x90"}, "KVStoreGivesNoHits"),
    ({MISSES: "0+50x90", HITS: "0+1x90"}, None),
    ({MISSES: "0+1x90"}, None),
]


def promtool(folder, command, document):
    (file := folder / "input.yaml").write_text(json.dumps(document))
    subprocess.run([monitoring.promtool(), *command.split(), file], check=True)


def test_every_alert_has_a_case():
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {a for _, a in CASES} - {None}


@pytest.mark.slow
@pytest.mark.parametrize(("series", "alert"), CASES)
def test_which_alert_fires(tmp_path, series, alert):
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'vllm:{name}{{instance="a",{labels}}}', "values": values}
            for key, values in series.items()
            for name, _, labels in [key.partition(",")]
        ],
        "promql_expr_test": [
            {"expr": query, "eval_time": "90m", "exp_samples": firing}
        ],
    }
    promtool(tmp_path, "test rules", {"rule_files": [str(ALERTS)], "tests": [test]})


@pytest.mark.slow
def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((monitoring.FOLDER / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query{index}", "expr": query.replace("$__rate_interval", "5m")}
        for index, query in enumerate(queries)
    ]
    assert rules
    promtool(tmp_path, "check rules", {"groups": [{"name": "all", "rules": rules}]})
