"""The manual's commands that need no engine, run by a shell as they are written.

They run in a fresh clone, with a Python that has only stock vLLM. A manifest stands in
for what `helm` would write.
"""

import os
import shutil
import subprocess
import sys

import pytest

from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT
from tests.commands.test_store import chunk
from tests.docs import pages

pytestmark = pytest.mark.slow

LOCAL = "python tools/apply.py", "stagewise apply", "stagewise check", "stagewise store"
LOCAL += "stagewise export --vllm", "git am", "git pull", "helm template"
MANIFESTS = CHECKOUT / "deploy/kubernetes"
STAND_INS = f"""
helm() {{ cat '{MANIFESTS}/prefill-decode.yaml'; }}
git() {{
    if [ "$1" = am ]; then command git -C vllm am -k "$PWD"/prs/*.patch
    else command git "$@"; fi
}}
"""
CONFIG = """{"model_type": "llama", "num_hidden_layers": 6, "hidden_size": 1024,
"num_attention_heads": 8, "num_key_value_heads": 4}"""


@pytest.fixture(scope="module")
def shell(tmp_path_factory, repository):
    """Runs a line in a clone, after the README's `pip install .` there."""
    home = tmp_path_factory.mktemp("manual")
    clone, env = home / "stagewise", home / "env"
    subprocess.run(["git", "clone", "-q", repository, clone], check=True)
    subprocess.run([sys.executable, "-m", "venv", env], check=True)
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    variables["PATH"] = f"{env}/bin:{variables['PATH']}"
    for role in "AUTHOR", "COMMITTER":
        variables |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@localhost"}

    def shell(line):
        script = STAND_INS + line.replace("/mnt/kv", "kv")
        command = ["bash", "-eo", "pipefail", "-c", script]
        done = subprocess.run(
            command, cwd=clone, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        return done.stdout

    (install,) = pages.starting("pip install", pages=[CHECKOUT / "README.md"])
    shell(install.line)
    trees.link_tree(provision.stock_tree(), next(env.glob("lib/*/site-packages")))

    # What the pages take their reader to have.
    trees.link_tree(provision.source(), clone / "vllm")
    shell("cd vllm; git init; git config core.trustctime false")
    shell("cd vllm; git add --all --force; git commit -qm stock; git tag stock")
    for name in "my-deployment.yaml", "deploy.yaml":
        shutil.copy(MANIFESTS / "prefill-decode.yaml", clone / name)
    shutil.copy(MANIFESTS / "store-one-node.yaml", clone / "more.yaml")
    (clone / "MODEL").mkdir()
    (clone / "MODEL/config.json").write_text(CONFIG)
    chunk(clone / "kv", 1)
    return shell


@pytest.mark.parametrize(
    "page",
    [p for p in pages.PAGES if any(c.starts(*LOCAL) for c in pages.commands(p))],
    ids=lambda page: page.name,
)
def test_page(shell, page):
    commands = pages.starting(*LOCAL, pages=[page])
    if commands[0].starts("stagewise apply --status"):
        shell("stagewise apply")
    for command in commands:
        assert shell(command.line).strip(), f"{command.line} said nothing"
    shell("stagewise apply --revert; cd vllm; git reset --hard stock; git clean -fd")
