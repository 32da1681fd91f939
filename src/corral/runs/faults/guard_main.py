"""The program of the guard process, which reports a trainer's crash, and ends a trainer that is frozen.

Native code that keeps the GIL stops every Python thread and signal handler, so only another process can act.
The trainer's watchdog sends a line of JSON several times a second, and Python's own low-level handler sends the number
of each signal, which needs no GIL. It is run by its path and imports nothing of Corral, so that it starts at once.
"""

import contextlib
import json
import os
import selectors
import signal
import socket
import sys
import time
from typing import Any

_TICK = 0.25
_SHOW_CURSOR = "\x1b[?25h\n"  # the progress bar hides it
_ECHO_SECONDS = 0.5
_HANG_UP, _KILL = getattr(signal, "SIGHUP", None), getattr(signal, "SIGKILL", signal.SIGTERM)
_SECONDS_AFTER_A_SECOND_SIGNAL = 2


def _say(text: str) -> None:
    # Unlike `os.write`, a file turns UTF-8 into what a Windows console takes.
    with contextlib.suppress(OSError), open(2, "wb", buffering=0, closefd=False) as errors:
        errors.write(f"{_SHOW_CURSOR if os.isatty(2) else ''}{text}\n".encode(errors="replace"))


def _is_stopped(process: int) -> bool:
    """By a debugger or SIGSTOP."""
    with contextlib.suppress(Exception):
        import psutil  # only now, since most guards never need it

        return psutil.Process(process).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _receive(link: socket.socket) -> bytes:
    """Nothing, once the trainer has gone."""
    try:
        return link.recv(65536)
    except ConnectionError:
        return b""


def _must_end(report: dict[str, Any], silence: float, signals: list[float]) -> bool:
    if signals:
        is_repeated = signals[-1] - signals[0] > _ECHO_SECONDS
        limit = max(_SECONDS_AFTER_A_SECOND_SIGNAL if is_repeated else report["signal_patience"], 2 * report["longest"])
        if min(silence, time.monotonic() - signals[0]) > limit:
            return True
    return bool(silence > max(report["patience"], report["seconds_left"]))


def main(parent: int, link_descriptor: int, wakeup_descriptor: int, counts_ctrl_c: int) -> None:
    counted = (signal.SIGTERM, signal.SIGINT) if counts_ctrl_c else (signal.SIGTERM,)
    if sys.platform == "win32":  # as `inherited` does for other children
        link, wakeup = (socket.fromshare(bytes.fromhex(word)) for word in sys.stdin.read().split())
    else:
        link, wakeup = socket.socket(fileno=link_descriptor), socket.socket(fileno=wakeup_descriptor)
    selector = selectors.DefaultSelector()
    for source in (link, wakeup):
        selector.register(source, selectors.EVENT_READ)
    report: dict[str, Any] = {}
    unread, silence, has_spoken = b"", 0.0, False
    signals: list[float] = []
    while True:
        ready = [key.fileobj for key, _ in selector.select(_TICK)]
        if link in ready:
            if not (data := _receive(link)):
                break
            *lines, unread = (unread + data).split(b"\n")
            report, silence, has_spoken = json.loads(lines[-1]) if lines else report, 0.0, False
            if not report:
                signals.clear()
            elif not report["has_signals"]:  # the program has handled them, except any that it has yet to hear of
                signals = [moment for moment in signals if time.monotonic() - moment < 4 * _TICK]
        elif os.getppid() != parent:  # a fork of the trainer holds the link open
            break
        for number in _receive(wakeup) if wakeup in ready else ():
            if number in counted or (number == _HANG_UP and not signals):
                signals.append(time.monotonic())
                with contextlib.suppress(OSError):
                    link.send(bytes([number]))
        if ready or not report or (silence > _TICK and _is_stopped(parent)):
            continue
        silence += _TICK  # not by the clock, which runs on while a scheduler suspends the job
        frozen = f"{report['name']} has been stuck for {silence:.0f} s in native code that lets nothing else run."
        if _must_end(report, silence, signals):
            _say(f"error: {frozen} {report['way_on']}")
            os.kill(parent, _KILL)
            return
        if silence > report["patience"] and report["is_inline"] and not has_spoken:
            _say(f"{frozen} Still waiting; Ctrl-C twice ends it. {report['way_on']}")
            has_spoken = True
    if report.get("is_inline"):  # a trainer that ends in order has sent an empty report first
        _say(
            f"error: The process ended abruptly. Unless it was killed, {report['name']} crashed it. {report['way_on']}"
        )


if __name__ == "__main__":
    sys.path.append(sys.argv[1])  # where psutil is
    main(*map(int, sys.argv[2:]))
