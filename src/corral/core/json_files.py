"""A pydantic model as a JSON file with a format version."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from corral.core.errors import InputError
from corral.core.files import write_atomically
from corral.core.text import printable
from corral.core.yaml_files import read_text, without_version

MAX_BYTES = 10_000_000
Model = TypeVar("Model", bound=BaseModel)


def write_model(path: Path, model: BaseModel, kind: str, version: int) -> None:
    write_atomically(path, json.dumps({f"{kind}_version": version, **model.model_dump()}).encode())


def read_model(path: Path, model: type[Model], kind: str, newest: int) -> Model | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    try:
        return model.model_validate(without_version(json.loads(read_text(path, MAX_BYTES)), path, kind, newest))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            printable(f"{path} is damaged: {'.'.join(map(str, fault['loc'])):.200}: {fault['msg']}.")
        ) from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
