"""Windows. `corral.core.processes.system` says what each part is for."""
