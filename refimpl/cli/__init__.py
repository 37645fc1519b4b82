"""The ``refimpl`` command.

Each module here that defines ``command``, a function or a ``typer.Typer``, is the subcommand of
its name. All are imported for every run, so each imports what is slow inside its functions.
Exit status: 0 good, 1 a check failed, 2 bad usage or input.
"""

import importlib
import pkgutil
import sys

import typer

from refimpl.errors import RefimplError


def build_app() -> typer.Typer:
    """Gather the subcommands."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def refimpl() -> None:
        """A reference for collective communication and the vocabulary-parallel loss."""

    for module in pkgutil.iter_modules(__path__):
        command = getattr(importlib.import_module(f"{__name__}.{module.name}"), "command", None)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=module.name)
        elif command is not None:
            app.command(module.name)(command)
    return app


def main() -> None:
    """Run the command, and turn refimpl's errors into one line."""
    try:
        build_app()(prog_name="refimpl")
    except RefimplError as error:
        print(f"refimpl: {error}", file=sys.stderr)
        sys.exit(2)
