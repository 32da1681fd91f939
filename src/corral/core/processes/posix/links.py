"""A stream of bytes in each direction between a parent and a child, as two pipes, which are the quickest way."""

import os
import resource
import sys
from contextlib import suppress
from functools import partial

assert sys.platform != "win32"

_DESCRIPTORS_FOR_A_CHILD = 8  # at most, while it starts
_OTHER_DESCRIPTORS = 200


def open_link() -> tuple[list[int], list[int]]:
    """The descriptors of our end, and those of the child's."""
    (their_reader, writer), (reader, their_writer) = os.pipe(), os.pipe()
    return [reader, writer], [their_reader, their_writer]


def inherited(descriptors: list[int]) -> list[int]:
    """In a child: its own numbers for the descriptors that its parent gave it."""
    return descriptors


def make_room_for_links(count: int) -> None:
    """Raise the limit on open files if that many children need it. macOS starts a program with 256."""
    needed = _OTHER_DESCRIPTORS + count * _DESCRIPTORS_FOR_A_CHILD
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))


class PipeLink:
    """One end, which takes over its descriptors. `read` and `write` may move fewer bytes than they are asked to."""

    def __init__(self, descriptors: list[int]) -> None:
        self.reader, self._writer = descriptors
        self.read, self.write = partial(os.read, self.reader), partial(os.write, self._writer)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)

    def close(self) -> None:
        os.close(self.reader)
        os.close(self._writer)
