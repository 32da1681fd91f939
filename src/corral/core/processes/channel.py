"""Numbered messages between a parent and one child."""

import struct
import time

from corral.core.processes.system import Link, Poller

READABLE = 1  # POLLIN

_HEADER = struct.Struct("<QQ")  # the message's number, and the length of its body
_SPIN_SECONDS = 1e-3
_MAX_PAUSE = 128


class Channel:
    """Its link wakes a sleeper, and closes when a process dies. Then calls raise `EOFError` or `ConnectionError`.

    The link also orders the writes to shared memory on any processor, since each message passes through a lock in
    the system's kernel. So what was written before `send` can be read after `receive`, and no sooner.

    Args:
        descriptors: One end from `open_link`.
    """

    def __init__(self, descriptors: list[int]) -> None:
        self.spins = False  # set only while every process has a core of its own
        link = Link(descriptors)
        self.reader, self.close = link.reader, link.close
        self._read_some, self._write_some = link.read, link.write
        self._poller = Poller()
        self._poller.register(self.reader, READABLE)
        self._pause = self._next_pause = 0

    def send(self, number: int, body: bytes = b"") -> None:
        data = _HEADER.pack(number, len(body)) + body
        sent = self._write_some(data)
        while sent < len(data):
            sent += self._write_some(memoryview(data)[sent:])

    def wait(self, seconds: float | None) -> bool:
        """Whether a message, or the end of the link, came in time."""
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
        header = self._read_some(_HEADER.size)
        if len(header) < _HEADER.size:
            header += self._read(_HEADER.size - len(header))
        number, length = _HEADER.unpack(header)
        return number, self._read(length) if length else b""

    def _read(self, length: int) -> bytes:
        data = self._read_some(min(length, 1 << 16))
        if len(data) == length:
            return data
        whole = bytearray(data)
        while data and len(whole) < length:
            whole += (data := self._read_some(min(length - len(whole), 1 << 16)))
        if len(whole) < length:
            raise EOFError
        return bytes(whole)
