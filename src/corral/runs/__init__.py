"""Settings, the Trainer, evaluation, checkpoints and logs."""
