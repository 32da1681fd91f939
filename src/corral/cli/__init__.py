"""The corral command: arguments and terminal output only."""
