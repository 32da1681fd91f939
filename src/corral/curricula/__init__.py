"""Levels that evolve with the agent: `corral evolve`."""

from corral.curricula.evolver import Evolver
from corral.curricula.space import LevelSpace

__all__ = ["Evolver", "LevelSpace"]
