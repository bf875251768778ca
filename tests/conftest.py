import json
import os

import pytest
from hypothesis import settings

from stagewise import cli

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

_NEED_VLLM = {
    "connector",
    "engines",
    "families",
    "infinistore",
    "any_release",
    "sealed",
    "vllm_0_10",
}


def pytest_collect_directory(path, parent):
    in_testbed = "STAGEWISE_TESTBED_TREE" in os.environ
    if path.parent.name == "tests" and path.name in _NEED_VLLM and not in_testbed:
        wanted = (parent.config.invocation_params.dir / a for a in parent.config.args)
        if any(path == arg or path in arg.parents for arg in wanted):
            raise pytest.UsageError(
                f"tests/{path.name} needs the testbed. Run: "
                f"make testbed {'VLLM=0.10.2 ' * (path.name == 'vllm_0_10')}"
                f"CMD='pytest tests/{path.name}'"
            )


def pytest_ignore_collect(collection_path):
    in_testbed = "STAGEWISE_TESTBED_TREE" in os.environ
    if collection_path.name in _NEED_VLLM and not in_testbed:
        return True
    # These need `--triton`, which would change the kernels of all other tests.
    if collection_path.name == "interpreted" and "TRITON_INTERPRET" not in os.environ:
        return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("STAGEWISE_NO_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"No test may skip in CI: {report.longrepr}"
    return report


@pytest.fixture
def stagewise(capsys):
    """Runs the command, for its exit status and its JSON or else its `text`."""

    def run(*args, text=False):
        capsys.readouterr()
        status = cli.main([*map(str, args), *["--json"] * (not text)])
        output = capsys.readouterr()
        return status, output.out + output.err if text else json.loads(output.out)

    return run
