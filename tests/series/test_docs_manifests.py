"""The manifests in vLLM's own docs are correct, so `stagewise check` finds no error."""

import re
import textwrap

import pytest

from testbed.setup import provision

_BLOCK = re.compile(r"(?ms)^ *(?:```yaml|cat <<EOF[^\n]*)\n(.*?)^ *(?:```|EOF)$")


@pytest.mark.parametrize(("page", "engines"), [("k8s.md", 3), ("frameworks/lws.md", 1)])
def test_no_errors(stagewise, tmp_path, page, engines):
    text = (provision.source() / "docs/deployment" / page).read_text()
    blocks = [textwrap.dedent(block) for block in _BLOCK.findall(text)]
    (file := tmp_path / "all.yaml").write_text("---\n".join(blocks))
    status, report = stagewise("check", file)
    assert status == 0, report
    assert len(report["engines"]) >= engines
