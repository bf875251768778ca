"""The type check of `make lint` sees vLLM's own definitions."""

from testbed.maintain import overlay_types
from testbed.setup import trees
from testbed.setup.cache import SEALED

if not SEALED:

    def test_a_name_that_vllm_loses_is_reported(tmp_path):
        tree = trees.link_tree(overlay_types.patched_source(), tmp_path / "tree")
        file = tree / "vllm/distributed/parallel_state.py"
        text = file.read_text().replace("def get_pp_group(", "def renamed(")
        file.unlink()
        file.write_text(text)
        errors = overlay_types.errors(tree)
        assert errors and all('"get_pp_group"' in error for error in errors), errors
