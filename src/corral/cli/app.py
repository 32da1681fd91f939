"""The entry point: gathers the commands, and turns a user's mistake into a line or two."""

import atexit
import gc
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

import corral
from corral.cli import commands
from corral.core.errors import CorralError


def _show_version(asked: bool) -> None:
    if asked:
        print(f"corral {corral.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train reinforcement-learning agents on the simulator that you already have."""


def build_app() -> typer.Typer:
    """Each module of `commands` gives its name to the `command` function that it holds."""
    app = typer.Typer(callback=_root, add_completion=False, pretty_exceptions_enable=False)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name.rstrip("_"))(import_module(f"{commands.__name__}.{module.name}").command)
    return app


def main() -> None:
    # Importing PyTorch makes a million objects that stay. Searching them for garbage, then and at exit, takes a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        status = build_app()(sys.argv[1:] or ["--help"], prog_name="corral", standalone_mode=False)
    except CorralError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: Cannot use {error.filename}: {error.strerror}.", file=sys.stderr)
        status = 1
    except Exception as error:
        # Typer's usage errors. Their class moves between releases; this method does not.
        if not hasattr(error, "format_message"):
            raise
        print(f"error: {error.format_message()}", file=sys.stderr)
        status = 2
    sys.exit(status)
