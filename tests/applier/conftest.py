"""A small vLLM and a small series, with the real tool copied beside them."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.applier import samples

TOOLS = Path(__file__).parents[2] / "tools"


@dataclass
class Release:
    """A checkout of stagewise."""

    home: Path

    def command(self, *args, python=sys.executable):
        return [python, "-I", "-B", self.home / "tools" / "apply.py", *args]

    def run(self, *args, python=sys.executable, **options):
        command = self.command(*args, python=python)
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def json(self, *args, **options):
        result = self.run(*args, "--json", **options)
        document = json.loads(result.stdout)
        assert document["ok"] == (result.returncode == 0)
        return document

    def succeed(self, *args):
        document = self.json(*args)
        assert document["ok"], document
        return document

    def states(self, tree):
        return {p["name"]: p["state"] for p in self.json(tree, "--status")["patches"]}

    def refuse(self, tree, *args, code, says, **options):
        """The command gives one line that says why, and touches nothing."""
        before = samples.snapshot(tree)
        result = self.run(tree, *args, **options)
        assert (result.returncode, result.stdout) == (1, "")
        (line,) = result.stderr.splitlines()
        assert says in line
        assert self.json(tree, *args, **options)["error"]["code"] == code
        assert samples.snapshot(tree) == before


@pytest.fixture
def make_release(tmp_path):
    def make(name, files):
        home = samples.write(tmp_path / name, files)
        skip = shutil.ignore_patterns("__pycache__")
        shutil.copytree(TOOLS, home / "tools", ignore=skip)
        return Release(home)

    return make


@pytest.fixture
def release(make_release):
    return make_release("stagewise", samples.SERIES)


@pytest.fixture
def install(tmp_path):
    """Installs a vLLM as pip does: by rename, leaving foreign files, with a RECORD."""

    def install(files=samples.PACKAGE, version="0.35.0"):
        site = tmp_path / "site packages"
        for old in site.glob("vllm-*.dist-info"):
            shutil.rmtree(old)
        files = files | {"vllm/_version.py": f"__version__ = version = '{version}'\n"}
        rows = []
        for path, text in files.items():
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest())
            rows.append(f"{path},sha256={digest.decode().rstrip('=')},{len(text)}\n")
        record = {f"vllm-{version}.dist-info/RECORD": "".join(rows)}
        return samples.write(site, files | record)

    return install


@pytest.fixture
def site(install):
    return install()


@pytest.fixture
def checkout(tmp_path):
    return samples.write(tmp_path / "src" / "vllm", samples.SOURCE)


@pytest.fixture
def unprivileged():
    """Options for a subprocess to which file permissions apply, even under root."""
    if os.geteuid():
        return {}

    def drop_capabilities():
        import ctypes

        drop_from_bounding_set, dac_override = 24, 1
        assert ctypes.CDLL(None).prctl(drop_from_bounding_set, dac_override) == 0

    return {"preexec_fn": drop_capabilities}
