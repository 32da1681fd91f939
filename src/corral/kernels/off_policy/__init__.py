"""Replay, DQN and SAC in Numba. `corral.algos` defines the same maths in PyTorch."""
