"""A few architectures that no family stands for. `make census` tries all."""

import json

import pytest

from stagewise.check.models import census as listed
from testbed.families import census, census_report
from testbed.families.case import Case, runner
from testbed.families.census_report import ONE_TP, SOME_PARTITIONS
from testbed.setup import trees

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def run():
    with runner("Hopper") as run:
        yield run


@pytest.mark.parametrize(
    "name",
    [
        "Step3p5ForCausalLM",
        "PaliGemmaForConditionalGeneration",
        "Qwen3VLForConditionalGeneration",
    ],
)
def test_a_first_stage_of_one_layer(run, name):
    outcome = census.with_cures(run, Case(name, *census.TRIALS["pull"]))
    assert outcome == ("works", ""), outcome.message[-300:]


_CURES = {
    "DeepseekV41ForCausalLM": ("store", SOME_PARTITIONS),
    "Step5ForCausalLM": ("pull", ONE_TP),
}


@pytest.mark.parametrize("name", _CURES)
def test_a_refusal_names_a_cure_that_works(run, name):
    trial, cure = _CURES[name]
    outcome = census.with_cures(run, Case(name, *census.TRIALS[trial]))
    assert outcome == ("works", cure), f"no cure: {outcome.message}"


def test_resuming_and_the_published_rows(tmp_path):
    # The first one's state is a convolution alone.
    names, file = ["Lfm3ForCausalLM", "NoSuchForCausalLM"], tmp_path / "census.json"
    saved = {"version": 2, "patch_set": trees.series().digest}
    earlier = {"Earlier": {"pull": ["works", ""], "push": ["wrong", ""]}}
    file.write_text(json.dumps(saved | {"results": earlier}))
    results = census.take([*names, "Earlier"], file)
    verdicts = [*map(census_report.verdict, results.values())]
    assert verdicts == ["works", "could not be built", "wrong"]
    assert json.loads(file.read_text())["results"].keys() == results.keys()
    assert census_report.row(names[0], results[names[0]]) == listed.rows()[names[0]]


@slow
def test_the_list_has_every_architecture():
    has_stages = census.architectures()
    assert has_stages.keys() == listed.rows().keys()
    without = {name for name in has_stages if not has_stages[name]}
    assert {listed.rows()[name].verdict for name in without} == {listed.NO_STAGES}


def test_the_page_and_the_list_agree():
    tried, unbuilt, _ = census_report.PAGE.read_text().split("\n## ")[1:]
    for name, row in listed.rows().items():
        assert (f"`{name}`" in unbuilt) == (row.verdict == listed.UNTRIED)
        assert f"`{name}`" in tried or row.verdict != listed.WORKS
