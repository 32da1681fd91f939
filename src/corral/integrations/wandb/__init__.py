"""Weights & Biases, from a process of its own."""
