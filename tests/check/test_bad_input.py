"""`stagewise check` refuses clearly, never crashes, and runs nothing."""

import contextlib
import copy
import subprocess
import sys

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stagewise import cli
from testbed.setup.cache import CHECKOUT
from tests.check.test_manifests import CASES, MANIFESTS, container, deployment
from tests.check.test_places import FILES

BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60)
)
CHAIN = "a0: &a0 {}\n" + "".join(
    f"a{i}: &a{i} {{<<: *a{i - 1}}}\n" for i in range(1, 200)
)
REFUSED = {
    "large": (b"#" * (9 << 20), "larger than 8 MiB"),
    "aliases": (BOMB.encode(), "expands to more than"),
    "cycle": (b"a: &a [*a]", "expands to more than"),
    "deep": (b"[" * 200 + b"]" * 200, "nested more than 100"),
    "very-deep": (b"[" * 1_000_000, "nest"),
    "deep-by-alias": (CHAIN.encode(), "nested more than 100"),
    "syntax": (
        b"kind: Pod\nspec:\n\tx: 1",
        "m.yaml:3: this is not YAML: this line has a tab",
    ),
    "no-break-space": (
        "kind: Pod\nspec:\n\xa0 x: 1".encode(),
        "m.yaml:3: this line has a no-break",
    ),
    "open-quote": (b"services: {a: {command: x 'y}}", "m.yaml:1: a quote"),
    "helm": (b"kind: Pod\n{{ if .Values.x }}\na: 1", "Render the template"),
    "latin-1": ("kind: Pod\n# é".encode("latin-1"), "m.yaml:2: this is not UTF-8"),
    "control": (b"kind: Pod\nx: \x01", "this is not YAML"),
    "empty": (b"", "no Kubernetes object"),
}


@pytest.mark.parametrize(("content", "says"), REFUSED.values(), ids=REFUSED)
def test_refusals(stagewise, tmp_path, content, says):
    (file := tmp_path / "m.yaml").write_bytes(content)
    status, report = stagewise("check", file)
    assert status == 1 and says in report["error"]["message"]


@pytest.mark.parametrize(
    "args",
    [
        *(["check"], ["check", "--model", "m"], ["export"], ["rebase"], ["verify"]),
        ["verify", "--prefill", "a"],
        ["verify", "--store", "a", "a"],
        ["verify", "--router", "a", "--decode", "b"],
    ],
)
def test_wrong_usage(args):
    with pytest.raises(SystemExit, match="2"):
        cli.main(args)


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert f"stagewise {command} " in capsys.readouterr().out.partition("example")[2]


def test_standard_input():
    command = [sys.executable, "-m", "stagewise", "check", "-"]
    text = (MANIFESTS / "report-e.yaml").read_text()
    result = subprocess.run(
        command, input=text, capture_output=True, text=True, cwd=CHECKOUT / "tools"
    )
    assert result.returncode == 1 and "<stdin>:21: error" in result.stdout


def test_nothing_is_run(stagewise, tmp_path):
    touch = f"touch {tmp_path}/ran"
    script = f'{touch}; eval "$({touch})"; vllm serve `{touch}` -tp $({touch})'
    text = yaml.safe_dump(deployment(container(script)))
    text += f"x: !!python/object/apply:os.system ['{touch}']\n"
    (file := tmp_path / "m.yaml").write_text(text)
    assert len(stagewise("check", file)[1]["engines"]) == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "script",
    [
        "A=aa;" + "A=$A$A;" * 200 + "vllm serve $A",
        "A='eval $A $A'; eval $A; vllm serve m",
        "(" * 20_000 + "vllm serve m" + ")" * 20_000,
    ],
    ids=["doubling", "recursion", "nesting"],
)
def test_scripts_that_would_grow_without_end(stagewise, tmp_path, script):
    (file := tmp_path / "m.yaml").write_text(
        yaml.safe_dump(deployment(container(script)))
    )
    assert "findings" in stagewise("check", file)[1]


def places(value):
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys if isinstance(value, (list, dict)) else ():
        yield value, key
        yield from places(value[key])


DOCUMENTS = [document for document, _ in CASES.values()]
DOCUMENTS += (
    d for f in sorted(MANIFESTS.iterdir()) for d in yaml.safe_load_all(f.read_text())
)
DOCUMENTS += (yaml.safe_load(FILES[n][0]) for n in FILES if n.endswith(".yaml"))
PIECES = [
    "vllm serve ",
    "-tp ",
    "--pp",
    " 0 ",
    "-1",
    "$",
    "'",
    '"',
    "\\",
    "{",
    "é",
    "=",
    "\n",
]
SCALARS = st.none() | st.integers() | st.lists(st.sampled_from(PIECES)).map("".join)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(DOCUMENTS), st.data())
def test_any_value_anywhere(stagewise, tmp_path, document, data):
    document = copy.deepcopy(document)
    parent, key = data.draw(st.sampled_from(list(places(document))))
    value = data.draw(SCALARS | st.lists(SCALARS) | st.just({"a": {}}))
    with contextlib.suppress(TypeError):
        value = parent[key] + value if data.draw(st.booleans()) else value
    parent[key] = value
    (file := tmp_path / "m.yaml").write_text(yaml.safe_dump(document))
    status, report = stagewise("check", file)
    assert report["ok"] == (status == 0)
