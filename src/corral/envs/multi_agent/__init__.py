"""Simulators with several agents. To the engine, each is one ordinary env with joint spaces: see `joint.py`."""
