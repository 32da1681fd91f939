"""Numba maths for learning."""
