"""Rollout storage, and the collector that fills it."""
