"""However it is built, the package carries its patches and works outside a checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT


def run(*command, **options):
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    return subprocess.check_output(command, env=env, text=True, **options)


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_the_installed_command_patches_its_own_environment(repository, tmp_path, form):
    if form == "git":
        package = f"git+{repository.as_uri()}"
    else:
        build = ["-m", "build", "--no-isolation", f"--{form}", "-o", tmp_path / "dist"]
        run(sys.executable, *build, repository)
        (package,) = (tmp_path / "dist").iterdir()
    env = tmp_path / "env"
    run(sys.executable, "-m", "uv", "venv", "-q", "--python", sys.executable, env)
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", env]
    run(*install, "--no-deps", package)
    site = next(env.glob("lib/python*/site-packages"))
    installed = {path.name.partition("-")[0] for path in site.glob("[a-z]*")}
    assert installed == {"stagewise", "vllm_stagewise"}
    trees.link_tree(provision.stock_tree(), site)

    def stagewise(*args):
        command = [env / "bin/stagewise", "apply", "--json", *args]
        return json.loads(run(*command, cwd=tmp_path))

    files = stagewise()["files"]
    assert stagewise("--status")["digest"] == trees.series().digest
    assert "vllm/distributed/kv_transfer/layouts/stage_overlap.py" in files
    assert sorted(stagewise("--revert")["files"]) == sorted(files)

    if form == "wheel":
        check = [env / "bin/stagewise", "check", *CHECKOUT.glob("deploy/kubernetes/*")]
        refusal = subprocess.run(check, capture_output=True, text=True)
        assert refusal.returncode == 1 and "pip install" in refusal.stderr
        shutil.rmtree(next(site.glob("vllm-0*")))
        run(*install, package)
        assert "8 vLLM command(s), 0 error(s)" in run(*check)
