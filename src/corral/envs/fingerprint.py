"""Digests of a simulator's source code, and the versions of the packages that it uses.

Comments, docstrings, layout and the block under `if __name__ == "__main__"` do not count. Nothing is imported.
"""

import argparse
import ast
import dataclasses
import dis
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import sys
import sysconfig
import textwrap
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from pydantic import BaseModel, ValidationError

from corral.core.credentials import is_credential
from corral.core.text import printable
from corral.envs.engine.envs import Envs
from corral.envs.factories import parameters_of
from corral.envs.resolve import as_list

_MAX_FILES = 100
_OURS = Path(__file__).resolve().parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_SCRIPT = "__main__"
ANONYMOUS = "<lambda>"  # marks the parts that belong to a lambda or a partial
OF_EVALUATION = "eval_env:"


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
        common = (name for name in self.source if name in other.source and ANONYMOUS not in name)
        return [printable(name) for name in common if self.source[name] != other.source[name]]

    def changes_in(self, other: "Fingerprint") -> list[str]:
        """In words."""
        upgraded = [
            printable(f"{name} was {version} and is {other.versions[name]}")
            for name, version in self.versions.items()
            if other.versions.get(name, version) != version and name not in ("numpy", "torch")
        ]
        return [*(f"{name} was edited" for name in self.edited_in(other)), *upgraded]


def fingerprint(envs: Envs | None, env: Any, wrappers: Any = (), eval_env: Any = None) -> Fingerprint:
    """Of the envs that `make` builds from `env` and `wrappers`. Open ones also show which classes they have."""
    walk, of_evaluation = _Walk(env, wrappers), _Walk(eval_env)
    for name in envs.engine.description.wrapper_files if envs else ():
        walk.add_file(Path(name))
    for name in envs.engine.description.env_files if envs else ():  # people also edit an installed env in place
        walk.add_file(Path(name), even_if_installed=True)
    source = walk.source | {OF_EVALUATION + name: digest for name, digest in of_evaluation.source.items()}
    versions = {name: version for name in sorted(walk.packages) if (version := version_of(name))}
    return Fingerprint(source=dict(sorted(source.items())), versions=versions)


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
    try:
        return _Code(_digest(ast.unparse(tree)), imports)
    except RecursionError:  # generated equations may have thousands of terms
        return _Code(_digest(repr(source)), imports)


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

    def __init__(self, *given: Any) -> None:
        """Each argument is as `env` or `wrappers` is for `make`."""
        self.source, self.packages = dict[str, str](), set[str]()
        self._files, self._objects = set[Path](), dict[int, Any]()
        self._changing_variables, self._changing_attributes = set[str](), set[str]()
        for entry in itertools.chain(*map(as_list, given)):
            for target in entry if isinstance(entry, Mapping) else [entry]:
                self.add_name(target) if isinstance(target, str) else self.add_object(target)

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
        if (
            path in self._files
            or not path.is_file()
            or len(self._files) >= _MAX_FILES
            or (is_installed and not even_if_installed)
        ):
            return
        self._files.add(path)
        with suppress(
            OSError, SyntaxError, ValueError, RecursionError
        ):  # it is on another machine, or is no Python source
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
        self._objects[id(thing)] = thing
        if isinstance(thing, functools.partial):
            self._add_all([thing.func, *thing.args, *thing.keywords.values()])
            arguments = {f"argument{index}": value for index, value in enumerate(thing.args)} | thing.keywords
            self._add_numbers(arguments, ANONYMOUS)
        elif isinstance(thing, types.ModuleType):
            if thing.__name__ != _SCRIPT and isinstance(file := vars(thing).get("__file__"), str):
                self.add_file(Path(file))
        elif isinstance(thing, types.FunctionType):
            self._add_function(thing)
        elif not isinstance(thing, type):
            self._add_all(
                [
                    type(thing),
                    *(getattr(thing, name, None) for name in ("__func__", "fget") if hasattr(type(thing), name)),
                ]
            )
        elif thing.__module__ != _SCRIPT:
            self.add_object(sys.modules.get(thing.__module__))
        else:
            self._add_all([*thing.__bases__, *vars(thing).values()])
            self._add_numbers(vars(thing), f"{thing.__name__}.", without=self._changing_attributes)

    def _add_all(self, things: Iterable[Any]) -> None:
        for thing in things:
            self.add_object(thing)

    def _add_function(self, function: types.FunctionType) -> None:
        """A script or a notebook also holds the training's settings, so there only what the env refers to counts."""
        instructions, used = list(_within(function.__code__)), dict[str, Any]()

        def named_by(*operations: str) -> set[str]:
            return {one.argval for one in instructions if one.opname in operations}

        with suppress(ValueError):  # a variable that has no value yet
            used |= inspect.getclosurevars(function).nonlocals
        if function.__module__ == _SCRIPT:
            used |= {name: function.__globals__[name] for name in named_by("LOAD_GLOBAL") & function.__globals__.keys()}
            self._add_script_text(function, instructions)
        else:
            self.add_object(sys.modules.get(function.__module__))
        self._changing_variables |= named_by("STORE_GLOBAL", "STORE_DEREF")
        self._changing_attributes |= named_by("STORE_ATTR")
        self._add_all(used.values())

        is_anonymous = function.__name__ == ANONYMOUS or function.__module__ != _SCRIPT
        for name, value in list(used.items()):  # of a dict or an object of settings; whole numbers there often count
            if isinstance(value, dict | argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(value):
                fields = (
                    value
                    if isinstance(value, dict)
                    else {key: getattr(value, key, None) for key in named_by("LOAD_ATTR")}
                )
                used |= {f"{name}.{key}": item for key, item in fields.items() if isinstance(item, float)}
        self._add_numbers(used, ANONYMOUS if is_anonymous else "", without=self._changing_variables)
        defaults = {name: one.default for name, one in parameters_of(function).items()}
        if function.__name__ == ANONYMOUS or function.__code__.co_filename == "<string>":  # the second is a dataclass's
            self._add_numbers(defaults, ANONYMOUS)

    def _add_script_text(self, function: types.FunctionType, instructions: list[dis.Instruction]) -> None:
        if function.__name__ == ANONYMOUS:  # its line has other code too
            text = repr([(one.opname, one.argval) for one in instructions if not inspect.iscode(one.argval)])
            self.source[f"{ANONYMOUS}lambda"] = _digest(text)
        else:
            with suppress(OSError, SyntaxError, RecursionError):  # it was generated, or typed at a prompt
                self.source[function.__qualname__] = _parse(textwrap.dedent(inspect.getsource(function))).digest

    def _add_numbers(self, values: Mapping[str, Any], prefix: str, without: Collection[str] = ()) -> None:
        """Those that only tell seeds apart are left out too."""
        for name, value in values.items():
            is_setting = not (name.startswith("__") or name in without or "seed" in name.lower())
            if is_setting and isinstance(value, int | float) and not is_credential(name, value):
                self.source[prefix + name] = str(value)
