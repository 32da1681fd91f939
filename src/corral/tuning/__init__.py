"""`corral search`: settings and network shapes, tried by Optuna's samplers on a pool of trainers."""
