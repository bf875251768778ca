"""Importing this does the slow part of an engine's start, for forks to inherit."""

from testbed.sim.engine import SimEngine
from testbed.sim.model import Model

with SimEngine(Model("F"), "1x1", role=None):
    pass
