"""Sampling on Ray actors, and envs for RLlib. Ray itself is imported only when it is needed."""
