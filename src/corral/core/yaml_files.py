"""Reads YAML as people save it, within limits, and runs nothing that it names. Writes YAML to match."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from corral.core.errors import InputError
from corral.core.files import check_version

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_PYTHON = "tag:yaml.org,2002:python/"


def _number_tag(text: str) -> str | None:
    """Numbers that PyYAML, which follows YAML 1.1, takes for text."""
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return _INT
    is_float = re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", text)
    return _FLOAT if is_float else None


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number and 010 as ten, leaves dates and 1:30 as text, and refuses a repeated key."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not hasattr(node, "checked"):  # after one pass the node also holds its merged keys
            node.checked = True  # type: ignore[attr-defined]
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        problem = f"the key {key.value!r} is given twice"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
        super().flatten_mapping(node)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is yaml.ScalarNode and implicit[0]:
            if ":" in value or tag.endswith(("timestamp", "value")):
                return self.DEFAULT_SCALAR_TAG
            return _number_tag(value) or tag
        return tag

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        digits = str(self.construct_scalar(node)).replace("_", "")
        return int(digits, 0 if "x" in digits or "b" in digits else 10)

    def construct_python_data(self, kind: str, node: Any) -> Any:
        """What `yaml.dump` writes for a tuple, an OrderedDict or a class. The last becomes its name, as text."""
        if kind == "tuple":
            return tuple(self.construct_sequence(node, deep=True))
        if kind.startswith("name:"):
            return kind.removeprefix("name:")
        if kind != "object/apply:collections.OrderedDict":
            problem = f"!!python/{kind:.80} would have to be run; write its value"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return dict(self.construct_mapping(node, deep=True).get("dictitems", {}))
        (pairs,) = self.construct_sequence(node, deep=True) or [[]]
        if len(mapping := dict(pairs)) < len(pairs):
            raise yaml.MarkedYAMLError(problem="a key is given twice", problem_mark=node.start_mark)
        return mapping


_Loader.add_constructor(_INT, _Loader.construct_whole_number)
_Loader.add_multi_constructor(_PYTHON, _Loader.construct_python_data)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either this module or another YAML reader would take for something else."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return (_number_tag(value) or tag) if kind is yaml.ScalarNode and implicit[0] else tag


def format_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A text file in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    from charset_normalizer import from_bytes  # here, so that a run that reads no file does not wait for it

    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    # These options turn off the guess from letter statistics, which misreads short files. The first that fits wins.
    decoded = from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", str(decoded)).rstrip("\x1a")  # DOS ends a file with Ctrl-Z


def read_yaml(path: Path) -> Any:
    # Text copied from a web page has no-break spaces, which YAML takes for letters.
    text = re.sub(r"(?m)(?:^|[:,-])[ \xa0]+", lambda gap: gap[0].replace("\xa0", " "), read_text(path))
    return parse_yaml(text, str(path))


def without_version(data: Any, origin: Path, kind: str, newest: int) -> dict[str, Any]:
    """The settings in one of Corral's files, without the key `{kind}_version`, which a hand-written file may omit."""
    if not isinstance(data, dict):
        raise InputError(f"{origin} should hold settings, one `name: value` on each line.")
    check_version(origin, kind, data.get(f"{kind}_version", 1), newest)
    return {str(name): value for name, value in data.items() if name != f"{kind}_version"}


def parse_yaml(text: str, origin: str) -> Any:
    """Plain data from YAML text. `origin` names the text in errors."""
    try:
        _check_limits(text, origin)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        # PyYAML lets Python's own errors through when a value does not fit its tag, as in `!!int x`.
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None


@dataclass
class _Extent:
    values: int = 1
    depth: int = 0


def _check_limits(text: str, origin: str) -> None:
    """Measure from the parser's events, so that nothing large or deep is ever built."""
    anchored: dict[str | None, _Extent] = {}
    open_collections: list[tuple[str | None, _Extent]] = [(None, _Extent())]
    total = 0
    for event in yaml.parse(text, _Loader):
        finished = _Extent()
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, finished = open_collections.pop()
            finished.depth += 1
            anchored[anchor] = finished
        else:
            if isinstance(event, yaml.AliasEvent):
                finished = anchored.get(event.anchor, finished)
            total += finished.values
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, _Extent()))
            anchored[event.anchor] = _Extent(MAX_VALUES)  # an alias to it from inside would never end
        else:
            parent = open_collections[-1][1]
            parent.values += finished.values
            parent.depth = max(parent.depth, finished.depth)
        if len(open_collections) - 1 + finished.depth > MAX_DEPTH:
            raise InputError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels.")
        if total > MAX_VALUES:
            raise InputError(f"{origin} expands to more than the limit of {MAX_VALUES:,} values.")
