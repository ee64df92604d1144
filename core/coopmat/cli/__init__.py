"""The command `coopmat`.

Another distribution adds a command with an entry point of the group `coopmat.commands`. Its name is
the command's, and it points to a function as Typer takes them.
"""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Callable, Sequence

import typer

from coopmat.cli import demo, emit, layout, targets
from coopmat.errors import CoopmatError, UnsupportedError
from coopmat.plugin.missing import what_to_install

_BUILT_IN: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "targets": targets.targets,
    "layout": layout.layout,
    "emit": emit.emit,
}


def main(arguments: Sequence[str] | None = None) -> None:
    given = list(sys.argv[1:] if arguments is None else arguments)
    # Without markup, what a plugin writes in its help stays text.
    app = typer.Typer(
        help="Write one kernel for the matrix units of any vendor.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, command in _BUILT_IN.items():
        app.command(name)(command)
    if not given or given[0] not in _BUILT_IN:  # so that ours never wait for others' imports
        for entry in importlib.metadata.entry_points(group="coopmat.commands"):
            if entry.name not in _BUILT_IN:
                _add(app, entry)
        if given[:1] == ["conform"] and (install := what_to_install("conform")):
            sys.exit(f"UnsupportedError: the command conform is not installed\n{install}")
    try:
        app(given, prog_name="coopmat")
    except CoopmatError as error:
        sys.exit(f"{type(error).__name__}: {error}")


def _add(app: typer.Typer, entry: importlib.metadata.EntryPoint) -> None:
    try:
        command = entry.load()
        trial = typer.Typer()
        trial.command()(command)
        typer.main.get_command(trial)  # a signature that Typer cannot read would stop every command
    except Exception as error:
        why = f"{type(error).__name__}: {error}"

        def refuse() -> None:
            raise UnsupportedError(
                f"the command {entry.name} is broken: {why}",
                hint=f"It comes from {entry.value}. Reinstall the distribution that has it.",
            )

        anything = {"ignore_unknown_options": True, "allow_extra_args": True}
        app.command(entry.name, help=f"Broken: {why}", context_settings=anything)(refuse)
    else:
        app.command(entry.name)(command)
