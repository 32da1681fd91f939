"""Reads YAML as people save it, within limits, and runs nothing that it names."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from corral.core.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded


class _Loader(yaml.SafeLoader):
    """Also reads 1e-3 as a number, leaves dates and 1:30 as text, and refuses a repeated key."""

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
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+|[-+]\.\d+", value):
                return "tag:yaml.org,2002:float"
        return tag


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A text file in UTF-8, UTF-16 or a Windows code page, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    try:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    """Plain data from YAML text. `origin` names the text in errors."""
    try:
        _check_limits(text, origin)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, IndexError) as error:
        # PyYAML lets the last four through when a value does not fit its tag, as in `!!int x`.
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _check_limits(text: str, origin: str) -> None:
    """Measure from the parser's events, so that nothing large or deep is ever built."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias to it from inside would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels.")
        if total > MAX_VALUES:
            raise InputError(f"{origin} expands to more than the limit of {MAX_VALUES:,} values.")
