"""What the tests do differently on Windows. Workers import this module, so it stays light."""

import ctypes
import faulthandler
import os
import signal
import subprocess
import sys

IS_WINDOWS = sys.platform == "win32"
KILLED = "exited with status 9" if IS_WINDOWS else "was killed by SIGKILL"  # what Corral says after `kill`
CRASHED = "an access violation" if IS_WINDOWS else "SIGSEGV"  # and after `crash`
# Not a virtual environment's python.exe, which is two processes.
SLEEPER = [sys._base_executable if IS_WINDOWS else sys.executable, "-S", "-c", "import time; time.sleep(1000)"]
# Options of Popen, for a process that `press_ctrl_c` can reach without reaching the tests.
OWN_TERMINAL = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"process_group": 0}

_CTRL_C = """
import ctypes, sys
console = ctypes.windll.kernel32
console.FreeConsole()
assert console.AttachConsole(int(sys.argv[1]))
console.SetConsoleCtrlHandler(None, True)
assert console.GenerateConsoleCtrlEvent(0, 0)
"""


def posix_only(test):
    import pytest

    return pytest.mark.skipif(IS_WINDOWS, reason="Windows has no such signals, forks, locks or shell")(test)


def kill(process_id):
    os.kill(process_id, 9)


def crash():
    if IS_WINDOWS:  # where ctypes would turn the fault into an exception
        faulthandler._read_null()
    ctypes.string_at(0)


def sleep_with_the_gil(seconds):
    """As native code may."""
    if IS_WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(1000 * seconds)
    else:
        ctypes.PyDLL(None).sleep(seconds)


def press_ctrl_c(process):
    """As the terminal does, for all that run in it."""
    if IS_WINDOWS:
        subprocess.run([sys._base_executable, "-S", "-c", _CTRL_C, str(process.pid)], check=True)
    else:
        os.killpg(process.pid, signal.SIGINT)
