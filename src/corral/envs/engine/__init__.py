"""The engine: inline and worker-process stepping, faults and episode statistics."""
