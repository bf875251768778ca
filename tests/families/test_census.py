"""A few architectures that no family stands for. `make census` tries all."""

import json

from testbed.families import census

VERDICTS = {
    "Qwen3VLForConditionalGeneration": "works",
    # Its state is a convolution alone.
    "Lfm3ForCausalLM": "works",
    "NoSuchForCausalLM": "could not be built",
}


def test_a_few_and_resuming(tmp_path):
    file = tmp_path / "census.json"
    saved = {"version": 1, "patch_set": census.trees.series().digest}
    earlier = {"Earlier": {"pull": ["works", ""], "push": ["wrong", ""]}}
    file.write_text(json.dumps(saved | {"results": earlier}))
    assert census.take([*VERDICTS, "Earlier"], file) == VERDICTS | {"Earlier": "wrong"}
    assert json.loads(file.read_text())["results"].keys() == {*VERDICTS, "Earlier"}
