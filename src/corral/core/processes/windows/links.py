"""A stream of bytes in each direction between a parent and a child, as a pair of loopback sockets.

Windows cannot wait for plain pipes. Python's waits for named ones fail on Ctrl-C, even if the handler holds it back.
"""

import select
import socket
import sys
import time
from collections.abc import Iterable

assert sys.platform == "win32"

close_descriptor = socket.close


def socket_pair() -> tuple[socket.socket, socket.socket]:
    while True:
        first, second = socket.socketpair()
        if first.getpeername() == second.getsockname():  # older Pythons accept whoever connects first
            for end in (first, second):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return first, second
        first.close()
        second.close()


def open_link() -> tuple[list[int], list[int]]:
    """The descriptors of our end, and those of the child's."""
    ours, theirs = socket_pair()
    return [ours.detach()], [theirs.detach()]


def shared_with(process_id: int, descriptors: Iterable[int]) -> bytes:
    """The input of a child that is to have these sockets. Winsock does not promise that an inherited one works."""
    words = []
    for descriptor in descriptors:
        end = socket.socket(socket.AF_INET, fileno=descriptor)
        try:
            words.append(end.share(process_id).hex())
        finally:
            end.detach()
    return " ".join(words).encode()


def inherited(descriptors: list[int]) -> list[int]:
    """In a child: its own numbers for the descriptors that its parent gave it."""
    return [socket.fromshare(bytes.fromhex(word)).detach() for word in sys.stdin.read().split()]


def make_room_for_links(count: int) -> None:
    """Windows has no low limit on handles."""


class SocketLink:
    """One end, which takes over its descriptors. `read` and `write` may move fewer bytes than they are asked to."""

    def __init__(self, descriptors: list[int]) -> None:
        (self.reader,) = descriptors
        end = socket.socket(socket.AF_INET, fileno=self.reader)
        end.setblocking(True)  # whatever default timeout the program has set
        end.set_inheritable(False)
        self.read, self.write, self.close = end.recv, end.send, end.close


class SocketPoller:
    """The part of `select.poll` that links need."""

    def __init__(self) -> None:
        self._readers: list[int] = []

    def register(self, reader: int, events: int) -> None:
        self._readers.append(reader)

    def unregister(self, reader: int) -> None:
        self._readers.remove(reader)

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        seconds = None if milliseconds is None else milliseconds / 1000
        if not self._readers:  # which `select` refuses
            time.sleep(seconds or 0)
            return []
        return [(reader, 1) for reader in select.select(self._readers, [], [], seconds)[0]]
