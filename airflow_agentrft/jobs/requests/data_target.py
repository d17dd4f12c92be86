"""Looks up what preparing data needs to know of a model: its family, and its recipe's sequence length."""

import logging

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.datasets import is_nova
from airflow_agentrft.datasets.prepare.preparation import Target
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.lookups import resolve_model
from airflow_agentrft.jobs.requests.recipes import find_recipe
from airflow_agentrft.techniques import find_technique

log = logging.getLogger(__name__)


def find_target(aws: AwsClients, model: str, technique: str) -> Target:
    """The family decides what is written, so it must be known. The length only decides a warning."""
    from botocore.exceptions import BotoCoreError, ClientError

    nova, arguments = is_nova(model), Arguments({"model": model}, aws.region)
    try:
        found = resolve_model(aws, arguments)
        if found is None:
            raise InvalidInputError(arguments.problems)
        nova = found.nova
        if find_technique(technique):
            return Target(nova, find_recipe(aws, found, technique, lora=True, sequence_length=None).sequence_tokens)
    except (InvalidInputError, BotoCoreError, ClientError) as error:
        if nova is None:
            raise
        log.warning("The sequence length of %s could not be looked up: %s", model, error)
    return Target(nova)
