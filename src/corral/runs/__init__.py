"""What a run is made of: its config, agent, evaluation and folder. `corral.training` drives them."""
