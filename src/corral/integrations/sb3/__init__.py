"""Stable-Baselines3: its vector envs in both directions, and its saved models."""
