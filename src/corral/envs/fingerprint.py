"""Digests of a simulator's source code, and the versions of the packages that it uses.

Comments, docstrings, layout and the block under `if __name__ == "__main__"` do not count. Nothing is imported.
"""

import ast
import dis
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from pydantic import BaseModel, ValidationError

from corral.core.credentials import is_credential
from corral.core.text import printable
from corral.envs.engine.envs import Envs
from corral.envs.resolve import as_list

_MAX_FILES = 100
_OURS = Path(__file__).resolve().parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_SCRIPT = "__main__"
_ANONYMOUS = "<lambda>"


class Fingerprint(BaseModel):
    """Policy files and checkpoints store its fields."""

    source: dict[str, str] = {}
    """A digest for each file, or for each function of a script. For a script's number, that number."""
    versions: dict[str, str] = {}

    @classmethod
    def in_header(cls, header: Mapping[str, Any]) -> "Fingerprint":
        """Empty where a stored file has none."""
        with suppress(ValidationError):
            return cls.model_validate(header.get("simulator"))
        return cls()

    def edited_in(self, other: "Fingerprint") -> list[str]:
        """The parts that both have, and that differ. A lambda that is passed again may be another one."""
        common = (name for name in self.source if name in other.source and _ANONYMOUS not in name)
        return [printable(name) for name in common if self.source[name] != other.source[name]]

    def changes_in(self, other: "Fingerprint") -> list[str]:
        """In words."""
        upgraded = [
            printable(f"{name} was {version} and is {other.versions[name]}")
            for name, version in self.versions.items()
            if other.versions.get(name, version) != version and name not in ("numpy", "torch")
        ]
        return [*(f"{name} was edited" for name in self.edited_in(other)), *upgraded]


def fingerprint(envs: Envs, env: Any, wrappers: Any = ()) -> Fingerprint:
    """Of open envs, with the `env` and the `wrappers` from which `make` built them."""
    walk = _Walk()
    for given in (*as_list(env), *as_list(wrappers)):
        for target in given if isinstance(given, Mapping) else [given]:
            walk.add_name(target) if isinstance(target, str) else walk.add_object(target)
    description = envs.engine.description
    for name in description.wrapper_files:
        walk.add_file(Path(name))
    for name in description.env_files:  # people also edit an installed env in place
        walk.add_file(Path(name), even_if_installed=True)
    versions = {name: version for name in sorted(walk.packages) if (version := version_of(name))}
    return Fingerprint(source=dict(sorted(walk.source.items())), versions=versions)


@functools.cache
def version_of(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package)
    return None


class _Code(NamedTuple):
    digest: str
    imports: list[tuple[int, str]]  # how many packages up each one starts, and its dotted name


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:12]


def _parse(source: str | bytes) -> _Code:
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not (isinstance(node, ast.If) and _is_main_guard(node))]
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return _Code(_digest(ast.unparse(tree)), imports)


def _is_main_guard(node: ast.If) -> bool:
    return ast.unparse(node.test) == f"__name__ == {_SCRIPT!r}"


_parse_once = functools.lru_cache(2 * _MAX_FILES)(_parse)


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _import_root(path: Path) -> Path:
    """The folder from which this file's outermost package is imported."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file() or folder == folder.parent)


def _files_of(root: Path, dotted: str) -> Iterator[Path]:
    """Those that importing the name from that folder runs. Its last parts may be a module's members."""
    for part in dotted.split("."):
        root /= part
        yield from filter(Path.is_file, (root / "__init__.py", root.parent / f"{part}.py"))


def _within(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)


class _Walk:
    """Follows imports through the user's own files, and stops at installed packages."""

    def __init__(self) -> None:
        self.source, self.packages = dict[str, str](), set[str]()
        self._files, self._objects, self._assigned = set[Path](), set[int](), set[str]()

    def add_name(self, name: str) -> None:
        entry_point = getattr(gymnasium.registry.get(name), "entry_point", name)
        if not isinstance(entry_point, str):
            self.add_object(entry_point)
        elif (place := entry_point.rpartition(":" if ":" in entry_point else ".")[0]).endswith(".py"):
            self.add_file(Path(place).expanduser())
        elif place == _SCRIPT:
            self.add_object(getattr(sys.modules[_SCRIPT], entry_point[len(place) + 1 :], None))
        else:
            self._add_import(Path.cwd(), place)

    def add_file(self, path: Path, even_if_installed: bool = False) -> None:
        path = path.resolve()
        root, is_installed = _import_root(path), _is_installed(path)
        if path.is_relative_to(_OURS) or (path.is_relative_to(_STANDARD_LIBRARY) and not is_installed):
            return
        if is_installed:
            self.packages.add(path.relative_to(root).parts[0].removesuffix(".py"))
        if path in self._files or len(self._files) >= _MAX_FILES or (is_installed and not even_if_installed):
            return
        self._files.add(path)
        with suppress(OSError, SyntaxError, ValueError):  # it is on another machine, or is no Python source
            code = _parse_once(path.read_bytes())
            self.source[path.relative_to(root).as_posix()] = code.digest
            for level, dotted in code.imports:
                self._add_import(path.parents[level - 1] if level else root, dotted)

    def _add_import(self, root: Path, dotted: str) -> None:
        top = dotted.partition(".")[0]
        files = list(_files_of(root, dotted)) if top.isidentifier() else []
        if not files and top.isidentifier() and top not in sys.stdlib_module_names:
            with suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(top)
                places = spec and (spec.submodule_search_locations or filter(None, [spec.origin]))
                files = [file for place in places or () for file in _files_of(Path(place).parent, dotted)]
        for file in files:
            self.add_file(file)

    def add_object(self, thing: Any) -> None:
        if id(thing) in self._objects:
            return
        self._objects.add(id(thing))
        if isinstance(thing, functools.partial):
            self._add_all([thing.func, *thing.args, *thing.keywords.values()])
        elif isinstance(thing, types.ModuleType):
            if thing.__name__ != _SCRIPT and isinstance(file := vars(thing).get("__file__"), str):
                self.add_file(Path(file))
        elif not isinstance(thing, type | types.FunctionType):
            self._add_all(filter(None, [type(thing), getattr(thing, "__func__", None), getattr(thing, "fget", None)]))
        elif thing.__module__ != _SCRIPT:
            self.add_object(sys.modules.get(thing.__module__))
        elif isinstance(thing, type):
            self._add_all([*thing.__bases__, *vars(thing).values()])
            self._add_numbers(vars(thing), f"{thing.__name__}.")
        else:
            self._add_script_function(thing)

    def _add_all(self, things: Iterable[Any]) -> None:
        for thing in things:
            self.add_object(thing)

    def _add_script_function(self, function: types.FunctionType) -> None:
        """A script or a notebook also holds the training's settings, so only what the env refers to counts."""
        instructions = list(_within(function.__code__))
        self._assigned |= {one.argval for one in instructions if one.opname in ("STORE_GLOBAL", "STORE_ATTR")}
        if function.__name__ == _ANONYMOUS:  # its line has other code too
            text = repr([(one.opname, one.argval) for one in instructions if not inspect.iscode(one.argval)])
            self.source[function.__qualname__] = _digest(text)
        else:
            with suppress(OSError, SyntaxError):  # it was generated, or typed at a prompt
                self.source[function.__qualname__] = _parse(textwrap.dedent(inspect.getsource(function))).digest
        names = (one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        with suppress(ValueError):  # a variable that has no value yet
            used |= inspect.getclosurevars(function).nonlocals
        self._add_all(used.values())
        self._add_numbers(used)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if numbers := [value for value in defaults if isinstance(value, int | float)]:  # as of a dataclass's fields
            self.source[f"{function.__qualname__} defaults"] = _digest(repr(numbers))

    def _add_numbers(self, values: Mapping[str, Any], prefix: str = "") -> None:
        """Without those that the code changes as it runs, and those that only tell seeds apart."""
        for name, value in values.items():
            is_setting = not (name.startswith("__") or name in self._assigned or "seed" in name.lower())
            if is_setting and isinstance(value, int | float) and not is_credential(name, value):
                self.source[prefix + name] = repr(value)
