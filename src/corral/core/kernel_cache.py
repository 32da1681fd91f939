"""Compiled kernels on disk. A file that is damaged or cannot be written costs a compilation, and nothing else.

Numba's own cache has no checksum, so it runs or chokes on whatever a power cut leaves, and a full disk is an error.
"""

import functools
import hashlib
import os
import pickle
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import caching, compiler, serialize

from corral.core.files import write_atomically
from corral.core.notices import notice

_ROOM_FOR_A_KERNEL = 2**24


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """One function's cache, with a file for each signature and processor. The methods are those that Numba calls."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self._function, self._folder = function, folder

    @property
    def cache_path(self) -> str:
        return str(self._folder)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if (payload := self._read(signature, context.codegen())) is None:
            return None
        try:
            saved_signature, parts = pickle.loads(payload)
            return compiler.CompileResult._rebuild(context, *parts) if saved_signature == signature else None
        except Exception:  # such as a class in the signature that has moved
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that hold only in this process
            return
        payload = serialize.dumps((signature, result._reduce()))
        try:
            write_atomically(self._path(signature, result.codegen), self._checksum(payload), payload)
        except OSError:
            _say_unwritable(self._folder.parent)

    def has(self, signature: Any, context: Any) -> bool:
        return self._read(signature, context.codegen()) is not None

    def wants(self, signature: Any, context: Any) -> bool:
        """Whether it lacks this signature and could store it."""
        if self.has(signature, context):
            return False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            return os.access(self._folder, os.W_OK) and shutil.disk_usage(self._folder).free > _ROOM_FOR_A_KERNEL
        except OSError:
            return False

    def _path(self, signature: Any, codegen: Any) -> Path:
        function, code = self._function, self._function.__code__
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        key = repr((code.co_filename, code.co_firstlineno, closure, signature, codegen.magic_tuple()))
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        return self._folder / f"{Path(code.co_filename).stem}.{function.__name__}-{digest}.nbc"

    def _checksum(self, payload: bytes) -> bytes:
        """It covers the source file's time too, so a kernel of an earlier install counts as damaged."""
        installed = Path(self._function.__code__.co_filename).stat().st_mtime
        return zlib.crc32(payload, zlib.crc32(repr(installed).encode())).to_bytes(4, "little")

    def _read(self, signature: Any, codegen: Any) -> bytes | None:
        try:
            data = self._path(signature, codegen).read_bytes()
            return data[4:] if data[:4] == self._checksum(data[4:]) else None
        except OSError:
            return None


@functools.cache
def _say_unwritable(root: Path) -> None:
    notice(f"Cannot write to {root}, so the next run compiles again. CORRAL_CACHE chooses another folder.")
