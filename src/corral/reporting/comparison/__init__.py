"""Says whether one group of runs is better than another, and how sure that is."""
