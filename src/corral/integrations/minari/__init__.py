"""Demonstrations as Minari datasets: reading them, and recording them."""
