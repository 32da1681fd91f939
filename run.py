"""`make demo` and the portable tests, for any system: `python run.py demo` or `python run.py test`."""

import argparse
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def python(*arguments: str) -> None:
    """Ctrl-C is left to the child, which saves its run. `subprocess` would kill it after a quarter of a second."""
    before = signal.signal(signal.SIGINT, lambda *_: None)  # the child would inherit `SIG_IGN`
    status = subprocess.call([PYTHON, *arguments], cwd=ROOT)
    signal.signal(signal.SIGINT, before)
    if status:
        sys.exit(status if status > 0 else 128 - status)


def install(stamp_name: str, *requirements: str) -> None:
    """Unless nothing has changed since the last time."""
    stamp, sources = VENV / stamp_name, [ROOT / "pyproject.toml", *(ROOT / "requirements").iterdir()]
    if stamp.exists() and all(source.stat().st_mtime <= stamp.stat().st_mtime for source in sources):
        return
    if not any(PYTHON.parent.glob("pip*")):  # a failed attempt leaves a Python with no pip
        if sys.version_info < (3, 11):  # noqa: UP036 (macOS's own python3 is older)
            sys.exit(f"error: Corral needs Python 3.11 or later, and {sys.executable} is older.")
        venv.create(VENV, with_pip=True, symlinks=sys.platform != "win32")
    python("-m", "pip", "install", "--quiet", "--constraint", "requirements/constraints.txt", *requirements)
    stamp.touch()


def demo() -> None:
    install("base", "--editable", ".")
    run = time.strftime("runs/demo-%Y%m%d-%H%M%S")
    python("-m", "corral", "train", "corral/Racer-v0", "--out", run)
    python("-m", "corral", "video", run)
    python("-m", "corral", "report", run)


def test() -> None:
    install("portable", "--editable", ".", "--requirement", "requirements/portable.txt")
    python("-m", "pytest", "-q", "@tests/portable.txt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["demo", "test"])
    {"demo": demo, "test": test}[parser.parse_args().task]()
