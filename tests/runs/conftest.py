from tests.cli.test_train import command
from tests.runs.clocked import simulated_clock

__all__ = ["command", "simulated_clock"]
