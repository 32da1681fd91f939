"""The RL Zoo's hyperparameter files, read as Corral's settings."""
