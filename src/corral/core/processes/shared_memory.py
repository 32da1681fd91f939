"""Memory that children map. It goes with its last user, however that one ends."""

import mmap
import os
import sys
import tempfile
import weakref
from typing import TypeAlias

if sys.platform == "win32":
    MemoryKey: TypeAlias = str

    class SharedMemory:
        """A named mapping, which exists from `allocate` on."""

        def __init__(self) -> None:
            self.key = f"corral-{os.urandom(16).hex()}"
            self.descriptors: list[int] = []

        def allocate(self, size: int) -> mmap.mmap:
            return map_memory(self.key, size)

        def close(self) -> None:
            pass

    def map_memory(key: MemoryKey, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, tagname=key)

    def keep_private(key: MemoryKey) -> None:
        """A name is not inherited."""

else:
    MemoryKey: TypeAlias = int

    class SharedMemory:
        """A file with no name. A child inherits `descriptors`, and passes `key` to `map_memory` after `allocate`."""

        def __init__(self) -> None:
            if hasattr(os, "memfd_create"):
                self.key: int = os.memfd_create("corral")
            else:  # macOS, whose shm_open needs a name that a killed process would leave behind
                with tempfile.TemporaryFile() as file:
                    self.key = os.dup(file.fileno())
            self.descriptors = [self.key]
            self._close = weakref.finalize(self, os.close, self.key)

        def allocate(self, size: int) -> mmap.mmap:
            os.ftruncate(self.key, size)
            return map_memory(self.key, size)

        def close(self) -> None:
            """What is mapped stays so."""
            self._close()

    def map_memory(key: MemoryKey, size: int) -> mmap.mmap:
        return mmap.mmap(key, size)

    def keep_private(key: MemoryKey) -> None:
        """In a child: keep it from the programs that a simulator starts."""
        os.set_inheritable(key, False)
