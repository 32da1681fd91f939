"""The run folder: what is written to it, and how it is read back to load a policy or to resume."""
