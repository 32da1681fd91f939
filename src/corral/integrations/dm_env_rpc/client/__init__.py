"""A dm_env_rpc server or game as an env."""
