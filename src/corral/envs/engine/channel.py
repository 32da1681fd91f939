"""Numbered messages between the parent and one worker, over a pair of pipes."""

import os
import select
import struct
import time

STEP, STEP_WITH_INFO = b"", b"i"  # any other message is a pickled call
MAY_SPIN = 1  # the word after a worker's cursor, in which the parent says whether it may spin while it waits

_HEADER = struct.Struct("<QQ")  # the message's number, and the length of its body
_SPIN_SECONDS = 1e-3
_MAX_PAUSE = 128


class Channel:
    """A pipe wakes a sleeper, orders the writes to shared memory, and closes when its process dies."""

    def __init__(self, reader: int, writer: int) -> None:
        self.spins = False  # set only while every process has a core of its own
        self.reader, self._writer = reader, writer
        self._poller = select.poll()
        self._poller.register(reader, select.POLLIN)
        self._pause = self._next_pause = 0

    def send(self, number: int, body: bytes = b"") -> None:
        data = _HEADER.pack(number, len(body)) + body
        sent = os.write(self._writer, data)
        while sent < len(data):
            sent += os.write(self._writer, memoryview(data)[sent:])

    def wait(self, seconds: float | None) -> bool:
        """Whether a message, or the end of the pipe, came in time."""
        poll = self._poller.poll
        if self._pause:
            self._pause -= 1
        elif self.spins:
            # Waking a sleeper costs as much as stepping several small envs, so look for a moment first.
            until = time.perf_counter() + _SPIN_SECONDS
            while time.perf_counter() < until:
                if poll(0):
                    self._next_pause //= 2
                    return True
            # The other side is busy, or is waiting for this very core. Spin ever more rarely.
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _MAX_PAUSE)
        return bool(poll(None if seconds is None else seconds * 1000))

    def receive(self) -> tuple[int, bytes]:
        header = os.read(self.reader, _HEADER.size)
        if len(header) < _HEADER.size:
            header += self._read(_HEADER.size - len(header))
        number, length = _HEADER.unpack(header)
        return number, self._read(length) if length else b""

    def _read(self, length: int) -> bytes:
        data = os.read(self.reader, min(length, 1 << 16))
        if len(data) == length:
            return data
        whole = bytearray(data)
        while data and len(whole) < length:
            whole += (data := os.read(self.reader, min(length - len(whole), 1 << 16)))
        if len(whole) < length:
            raise EOFError
        return bytes(whole)

    def close(self) -> None:
        os.close(self.reader)
        os.close(self._writer)
