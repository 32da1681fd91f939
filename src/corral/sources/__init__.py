"""From anything that a user has to a vector env."""
