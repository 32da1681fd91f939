"""The file behind `--config`: Corral's own YAML, or an RL Zoo file."""
