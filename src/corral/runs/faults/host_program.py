"""What the program around the trainer is. That decides whether a pause is a fault, and whether it may be ended."""

import sys


def is_in_notebook() -> bool:
    """Ending a notebook's kernel would lose all its variables, and the user has a button for that."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def has_ide_debugger() -> bool:
    """The debugger of VS Code and PyCharm stops every thread at a breakpoint, which looks like a deadlock."""
    return getattr(sys.modules.get("pydevd"), "get_global_debugger", lambda: None)() is not None
