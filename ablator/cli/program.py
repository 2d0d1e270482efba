"""The entry point, the global options and the list of commands.

Each command is a module of this package. Its `run_command` is the callback, and its docstring is the help text:
a description, then a paragraph with an example.
"""

import atexit
import gc
import io
import logging
import sys
from collections import UserDict
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ablator.cli.options import DatabasePath
from ablator.plugins.importing import use_bundled_core

COMMAND_SUMMARIES = {
    "init": "Write a starter grid.toml.",
    "check": "Test this machine or a SLURM node.",
    "plan": "Validate and record a grid, and estimate its cost.",
    "run": "Train the planned runs locally.",
    "submit": "Submit the planned runs to SLURM.",
    "retry": "Restart failed and cancelled runs.",
    "cancel": "Cancel runs.",
    "status": "Show progress and failures.",
    "logs": "Show run logs.",
    "show": "Show one run's details.",
    "report": "Print tables or write figures.",
    "reconstruct": "Apply a trained network.",
    "export-model": "Save a trained network with torch.export.",
    "studies": "List the studies.",
    "sync": "Update or rebuild the database from jobs/.",
    "export": "Write results as JSON Lines.",
    "import": "Merge exported results.",
    "remove": "Delete a study.",
    "clean": "Delete unused caches, frozen code and checkpoints.",
}

log = logging.getLogger("ablator")


@cache
def _load_command(name: str) -> Any:
    module = import_module(f"ablator.cli.{'import_' if name == 'import' else name.replace('-', '_')}")
    description, _, example = (module.__doc__ or "").strip().rpartition("\n\n")
    command = typer.Typer(add_completion=False, rich_markup_mode=None)
    command.command(name, help=description, epilog=example)(module.run_command)
    return typer.main.get_command(command)


class _LazyCommands(UserDict[str, Any]):
    """Imports a command on lookup, so that none pays for the imports of the others."""

    def __getitem__(self, key: str) -> Any:
        super().__getitem__(key)  # raises KeyError for an unknown command
        return _load_command(key)


class _LazyGroup(TyperGroup):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.commands = _LazyCommands(COMMAND_SUMMARIES)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):  # the default would import every command to read its help
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))


app = typer.Typer(
    cls=_LazyGroup,
    help="Find out which unrolled network to build: train a grid of designs, get tables and figures.",
    epilog="Example: ablator run quickstart",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"ablator {version('unrolled-ablator')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]


@app.callback()
def _apply_global_options(context: typer.Context, db: DatabasePath = None, version: Version = False) -> None:
    context.default_map = {name: {"db": db} for name in COMMAND_SUMMARIES if db}  # --db may precede the command


@use_bundled_core()
def main() -> None:
    """Run the command in `sys.argv`. Invalid input and OS errors exit with code 2, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # tables have symbols such as ±, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # A short command would spend a fifth of its time in garbage collection over its imports, including at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    from core.utils.errors import InputError

    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="ablator")
    except (InputError, OSError) as error:
        log.error("error: %s", error)
        sys.exit(2)
