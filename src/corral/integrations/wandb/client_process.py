"""The trainer's end of the Weights & Biases process. Nothing here raises, and only `finish` waits."""

import json
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from corral.core.notices import notice
from corral.core.processes.children import NOWHERE, PIPE, start_process

SECONDS_TO_FINISH = 60
MAX_WAITING = 20_000  # messages, of about a kilobyte


class ClientProcess:
    def __init__(self, working_folder: Path) -> None:
        self.is_up = True
        self._outbox: queue.Queue[bytes] = queue.Queue()
        self._lock = threading.Lock()
        self._process = start_process(
            [sys.executable, "-P", Path(__file__).with_name("client_main.py")],
            grace_seconds=SECONDS_TO_FINISH,
            stdin=PIPE,
            stdout=PIPE,
            stderr=NOWHERE,
            folder=working_folder,
        )
        self._listener = threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True)
        self._listener.start()
        threading.Thread(target=self._write, args=[self._process.stdin], daemon=True).start()

    def send(self, kind: str, content: Any) -> None:
        if self._outbox.qsize() >= MAX_WAITING:
            self.give_up("it takes no more data")
        if self.is_up:
            self._outbox.put(f"{json.dumps([kind, content], default=float)}\n".encode())

    def finish(self, exit_code: int) -> None:
        self.send("finish", exit_code)
        try:
            self._listener.join(SECONDS_TO_FINISH)
            if self._listener.is_alive():
                self.give_up(f"it did not finish in {SECONDS_TO_FINISH} s; wandb sync uploads the rest")
        finally:
            self.is_up = False
            self._end()

    def give_up(self, reason: str) -> None:
        with self._lock:
            was_up, self.is_up = self.is_up, False
        if was_up:
            notice(f"Weights & Biases logging has stopped, and the run is not affected: {reason.rstrip('.')}.")
            self._end()

    def _end(self) -> None:
        self._outbox.put(b"")
        self._process.kill()

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # the listener says why the pipe broke
            while line := self._outbox.get():
                pipe.write(line)
                pipe.flush()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for raw in pipe:
                line = raw.decode(errors="replace").strip()
                if line.startswith("!"):
                    self.give_up(line[1:])
                else:
                    notice(line)
        if status := self._process.wait():
            self.give_up(f"its process ended with status {status}")
