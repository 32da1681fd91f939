"""From any simulator that a user has to one vector env: finding it, adapting it, and stepping it."""
