"""The entry point, which gathers the commands."""

import sys
from importlib import import_module
from typing import Annotated

import typer

import corral
from corral.cli.exits import run_and_exit

# In the order of the help. Each is a module of `commands`, with a function `command`.
_COMMANDS = "train resume eval_ compare record video report export import_ check bench serve evolve search track play"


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


def main() -> None:
    run_and_exit(lambda: build_app()(sys.argv[1:] or ["--help"], prog_name="corral", standalone_mode=False))
