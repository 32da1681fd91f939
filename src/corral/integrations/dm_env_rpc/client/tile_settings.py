"""The names of the Unity tile game's settings."""

MAP, STARTS, FOODS, MAX_STEPS = "seed", "agent_pos_space", "object_pos_space", "max_steps"
