"""The engine's names for what `corral.core.processes` offers."""

from corral.core.processes.affinity import current_core, spread_over_cores
from corral.core.processes.children import started_here
from corral.core.processes.descendants import child_ids, kill_children

__all__ = ["child_ids", "current_core", "kill_children", "spread_over_cores", "started_here"]
