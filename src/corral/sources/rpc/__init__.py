"""The dm_env_rpc client. Only `names` can be imported without the `rpc` extra."""
