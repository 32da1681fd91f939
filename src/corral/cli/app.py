"""The entry point: gathers the commands, and turns a user's mistake into a line or two."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

import corral
from corral.core.credentials import scrubbed
from corral.core.errors import CorralError

# In the order of the help. Each is a module of `commands`, with a function `command`.
_COMMANDS = "train resume eval_ video report export import_ check bench serve evolve search track play"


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
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for module in _COMMANDS.split():
        app.command(module.rstrip("_"))(import_module(f"corral.cli.commands.{module}").command)
    return app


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


def main() -> None:
    # Importing PyTorch makes a million objects that stay. Searching them for garbage, then and at exit, takes a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # scores have a ±, which not every encoding has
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
        print(f"error: {scrubbed(_usage_mistake(error))}", file=sys.stderr)
        status = 2
    sys.exit(status)
