"""Corral outward: Stable-Baselines3 and ONNX."""
