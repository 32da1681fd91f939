"""Any env as a dm_env_rpc server."""
