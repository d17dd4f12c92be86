"""`agentrft demo`."""

import logging
import os
import signal
from importlib.util import find_spec
from typing import Annotated

import typer

from airflow_agentrft.cli.terminal import note
from airflow_agentrft.errors import InvalidInputError, MissingExtraError

app = typer.Typer()


@app.command()
def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave it running, and print the UI's address and login.")
    ] = False,
    train: Annotated[
        bool, typer.Option("--train", help="Really train a small model on this machine. Needs the train extra.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="With --train, another Hugging Face model to train.", show_default=False)
    ] = None,
) -> None:
    """Run all five techniques on a throwaway Airflow, against a local SageMaker. Needs no AWS account."""
    if model is not None and not train:
        raise InvalidInputError("--model names the model that --train trains. Add --train, or leave --model out.")
    if not all(find_spec(name) for name in ("moto", "mlflow", "psutil")):
        raise MissingExtraError.of("local", "The demo")
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    if train:
        from airflow_agentrft.local.rehearsal.download import DEFAULT_MODEL, fetch_model

        # Download now, while the user's proxy settings still apply.
        model = fetch_model(DEFAULT_MODEL if model is None else model)
    _isolate()

    from airflow_agentrft.local.airflow.processes import StackError
    from airflow_agentrft.local.demo.run import run_demo

    try:
        if run_demo(keep=keep, train_model=model):
            return
    except StackError as error:  # Exit with 1 and not 2, since the user made no mistake.
        note(f"error: {error}")
    raise typer.Exit(1)


def _isolate() -> None:
    """The local service and the bridge run in this process, and must not see the user's accounts either."""
    from airflow_agentrft.local.airflow.settings import isolated_environment

    environment = isolated_environment()
    os.environ.clear()
    os.environ.update(environment)
    # A broken rollout is reported in its job's log. Here it would only tear the progress table.
    logging.getLogger("airflow_agentrft.agents").addHandler(logging.NullHandler())
