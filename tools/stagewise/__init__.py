"""Applies and maintains the stagewise patch set for vLLM."""

import sys

from stagewise.moved import Finder

__version__ = "0.1.0"

sys.meta_path.append(Finder())
