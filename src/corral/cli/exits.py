"""Runs a command to its exit status, with a line or two for a user's mistake."""

import atexit
import gc
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from corral.cli.output import prepare_output
from corral.core.credentials import scrubbed
from corral.core.errors import CorralError

ERROR_PREFIX = "error: "


def _usage_mistake(error: Any) -> str:
    """Other trainers have a flag for each setting, so an unknown flag is often one of ours."""
    flag, context = getattr(error, "option_name", ""), getattr(error, "ctx", None)
    if flag and context and context.info_name in ("train", "resume", "evolve", "search"):
        from corral.runs.config import OTHER_NAMES, Config

        name = flag.lstrip("-").replace("-", "_")
        if name == "env" and context.info_name != "resume":
            return f"The env needs no flag: corral {context.info_name} CartPole-v1"
        if (name := OTHER_NAMES.get(name, name)) in Config.model_fields:
            return f"There is no option {flag}. Write --set {name}=VALUE."
    return str(error.format_message())


def run_and_exit(command: Callable[[], Any]) -> NoReturn:
    # Importing PyTorch makes a million objects that stay. Searching them for garbage, then and at exit, takes a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    prepare_output()
    try:
        status = command()
    except CorralError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        status = 1
    except OSError as error:
        if error.filename is None:
            raise
        print(f"{ERROR_PREFIX}Cannot use {error.filename}: {error.strerror}.", file=sys.stderr)
        status = 1
    except Exception as error:
        # Typer's usage errors. Their class moves between releases; this method does not.
        if not hasattr(error, "format_message"):
            raise
        print(f"{ERROR_PREFIX}{scrubbed(_usage_mistake(error))}", file=sys.stderr)
        status = 2
    sys.exit(status)
