"""Training and playing with several agents. One policy learns at a time, as an ordinary `Agent` on ordinary envs."""
