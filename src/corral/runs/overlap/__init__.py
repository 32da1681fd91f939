"""Learning while the envs step, with a lag of exactly one update."""
