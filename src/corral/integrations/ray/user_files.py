"""Finds the user's own files behind an env: its code, what that imports, and the data that either names.

It follows names, and does not take the whole folder, which may be a home folder full of private things.
"""

import ast
import functools
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.core.errors import InputError
from corral.core.files import expand_home
from corral.core.notices import notice
from corral.core.yaml_files import read_yaml

MAX_BYTES, MAX_FILES = 200_000_000, 20_000
_LIBRARIES = (".so", ".pyd", ".dylib")


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links stay as they are, so that a file's neighbours stay the ones that its user sees."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100 (`resolve` follows links)


class Finder:
    def __init__(self) -> None:
        self.files: set[Path] = set()
        self.folders: set[Path] = set()  # that were taken whole
        self.import_roots: list[Path] = []
        self._bytes = 0
        self._modules: set[Path] = set()  # taken already; a package's files import it again, each one level deeper

    def add_code(self, code: Any) -> None:
        """An env, a wrapper, an encoder or an algorithm, in any form that its setting takes."""
        if isinstance(code, list | tuple):
            for item in code:
                self.add_code(item)
        elif isinstance(code, Mapping):
            self.add_code([*code, *code.values()])
        elif isinstance(code, functools.partial):
            self.add_code(code.func)
            self.add_data([code.args, code.keywords])
        elif isinstance(code, str):
            place = code.rpartition(":" if ":" in code else ".")[0]
            if place.endswith(".py"):
                self._add_source(file := absolute(place).resolve(), file.parent)
            else:
                self._add_module(place.partition(".")[0], [Path.cwd(), *map(absolute, sys.path)])
        elif hasattr(code, "vector_entry_point"):  # a registered id
            self.add_code([code.entry_point, code.vector_entry_point])
            self.add_data(code.kwargs)
        elif (module := getattr(code, "__module__", None)) == "__main__":
            if script := getattr(sys.modules[module], "__file__", None):
                self._add_source(file := absolute(script).resolve(), file.parent)
        elif module:
            self.add_code(f"{module}:")

    def add_data(self, value: Any) -> None:
        """The files and folders that arguments name, at any depth."""
        for text in _texts(value):
            if _exists(path := absolute(text)) and not Path.cwd().is_relative_to(path):
                self.add_path(path)

    def add_path(self, path: Path) -> None:
        if path.is_dir() and path not in self.folders:
            self.folders.add(path)
            for file in _files_under(path):
                self._take(file, path)
        elif path.is_file() and self._take(path, path) and path.suffix.lower() in (".yaml", ".yml", ".json"):
            with suppress(InputError, OSError):  # the env will say what is wrong with its own file
                document = read_yaml(path)
                self._add_named(_texts(document), path.parent)
                if isinstance(document, dict) and "resolution" in map(str.lower, map(str, document)):
                    self._add_map_image(path, document)

    def _add_map_image(self, path: Path, document: dict[Any, Any]) -> None:
        """A ROS map often names its image by the path that it had on the car."""
        from corral.sims.racer.tracks.ros_map import source_files  # only a map is worth importing SciPy for

        names = {re.split(r"[/\\]", text.strip())[-1].lower() for text in _texts(document)}
        for file in source_files(path):
            if file.name.lower() in names:
                self.add_path(absolute(file))

    def _add_named(self, texts: Iterator[str], folder: Path) -> None:
        """Any text might be a path by chance, so only what lies below this folder or the working one counts."""
        for text in texts:
            for base in {folder, Path.cwd()}:
                path = absolute(base / text)
                if base in path.parents and not path.name.startswith(".") and _exists(path):
                    self._try_adding(path)

    def _try_adding(self, path: Path) -> None:
        before = set(self.files), set(self.folders), self._bytes
        try:
            self.add_path(path)
        except InputError:
            self.files, self.folders, self._bytes = before
            notice(f"{path} is too large to send to the nodes. If the env needs it, put it on each, and name it there.")

    def _add_module(self, name: str, roots: list[Path]) -> None:
        if not name.isidentifier() or name == "corral" or name in sys.stdlib_module_names:
            return
        for root in roots:
            if root / name in self._modules:
                return
            files = [file for file in root.glob(f"{name}.*") if file.suffix in (".py", *_LIBRARIES)]
            if (files or (root / name / "__init__.py").is_file()) and _is_installed(root):
                return
            if (root / name).is_dir() and not _is_installed(root):
                files += [file for file in _files_under(root / name) if file.suffix in (".py", *_LIBRARIES)]
            if files:
                self._modules.add(root / name)
                for file in files:
                    self._add_source(file, root)
                return

    def _add_source(self, file: Path, root: Path) -> None:
        if root not in self.import_roots:
            self.import_roots.append(root)
        if not file.is_file() or not self._take(file, file) or file.suffix != ".py":
            return
        try:
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except (SyntaxError, ValueError, OSError):
            return
        imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        for name in {name.partition(".")[0] for name in imported}:
            self._add_module(name, [root])
        self._add_named(_texts([node.value for node in nodes if isinstance(node, ast.Constant)]), file.parent)

    def _take(self, file: Path, origin: Path) -> bool:
        """Whether the file is new."""
        if file in self.files:
            return False
        self.files.add(file)
        self._bytes += file.stat().st_size
        if self._bytes > MAX_BYTES or len(self.files) > MAX_FILES:
            raise InputError(
                f"With {origin}, the env's files pass the {MAX_BYTES / 1e6:.0f} MB or {MAX_FILES:,} files that go to "
                "the nodes. Put them at the same path on every node, and set ray_files=false."
            )
        return True


def _texts(value: Any) -> Iterator[str]:
    """Every text in nested data that could be a path."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | Path) and 0 < len(text := str(value)) < 1024 and text.isprintable():
        yield text


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (`Path.exists` raises on a name that is too long)


def _files_under(folder: Path) -> Iterator[Path]:
    """All but hidden ones and Python's caches."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (file for name in names if not name.startswith(".") and (file := Path(parent, name)).is_file())


def _is_installed(root: Path) -> bool:
    """Whether pip or Python put this folder's modules there, in which case every node has its own."""
    homes = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return root.name in ("site-packages", "dist-packages") or any(root.is_relative_to(home) for home in homes)
