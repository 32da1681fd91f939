"""Linux and macOS. `corral.core.processes.system` says what each part is for."""
