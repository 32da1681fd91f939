"""Rollouts, the collectors that fill them, and replay."""
