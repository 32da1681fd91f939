"""`algo=auto`: surveys the simulator, chooses a learner, and tries others when that one is stuck."""
