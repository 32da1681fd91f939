"""Simulators that hang, crash or end the process: noticing it, saving the run, and saying what happened."""
