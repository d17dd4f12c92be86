"""The `agentrft` command. Each module named in `_COMMANDS` has a Typer `app`."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from airflow_agentrft import __version__
from airflow_agentrft.cli.mistakes import ExitCode, explain
from airflow_agentrft.cli.terminal import note

_COMMANDS = (
    "demo",
    "validate",
    "prepare",
    "jobs",
    "models",
    "compare",
    "endpoints",
    "cost",
    "init",
    "doctor",
    "reward",
    "agent",
    "bridge",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Fine-tune models on SageMaker from Airflow."""


def build_app(only: str | None = None) -> typer.Typer:
    """Assemble the command. With `only`, the other subcommands are not imported."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_options)
    for command in [only] if only in _COMMANDS else _COMMANDS:
        app.add_typer(import_module(f"{__name__}.{command}").app)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code. Only a bug in the provider shows a traceback."""
    try:
        code = _invoke(list(arguments))
        sys.stdout.flush()
        return code
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        # rich answers a closed pipe with SystemExit.
        cause = error.__context__ if isinstance(error.__context__, BrokenPipeError) else error
        if (explained := explain(cause)) is None:
            raise
    code, message = explained
    try:
        if message:
            note(f"error: {message}")
    except BrokenPipeError:
        return ExitCode.CLOSED_PIPE
    return code


def _invoke(arguments: list[str]) -> int:
    # Typer's own main loop would draw usage errors as a box, and exit with 1 on a closed pipe.
    command = typer.main.get_command(build_app(arguments[0] if arguments else None))
    try:
        with command.make_context("agentrft", arguments) as context:
            command.invoke(context)
    except typer.Exit as ending:
        return ending.exit_code
    return ExitCode.OK


def main() -> None:
    # Most of a command's objects come from its imports. Collecting those, now or at exit, frees nothing.
    gc.set_threshold(200_000, 20, 100)
    code = run(sys.argv[1:])
    gc.freeze()
    if code == ExitCode.CLOSED_PIPE:
        # Python flushes both streams on its way out, and would complain again.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
