import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

OVERLAY = Path(__file__).parents[2] / "overlay" / "vllm"


@pytest.fixture(scope="session")
def load():
    """Loads an overlay module by path. That fails if it imports vLLM or torch."""
    return lambda path: SimpleNamespace(**runpy.run_path(str(OVERLAY / path)))
