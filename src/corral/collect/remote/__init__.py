"""Sampling on Ray actors. Only `cluster` and `crew` talk to Ray, and neither imports it before it is needed."""
