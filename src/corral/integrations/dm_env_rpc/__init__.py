"""The dm_env_rpc protocol: a client for game builds, and `corral serve`."""
