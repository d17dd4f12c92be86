"""Finds the recipe that SageMaker will use for a model and technique, and its hyperparameter spec."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import dataclass, replace
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, is_transient
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.job import EVALUATION
from airflow_agentrft.jobs.requests.lookups import Model, unless_denied
from airflow_agentrft.techniques import technique_named, technique_of_hub_alias

log = logging.getLogger(__name__)

Spec = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Recipe:
    #: None if it could not be read, and then hyperparameters go unchecked.
    spec: Spec | None = None
    sequence_tokens: int | None = None
    #: What messages call it.
    name: str = "evaluation"
    #: In the spec, but not for the user to set.
    set_by_service: frozenset[str] = frozenset()


def unread_recipe(technique: str) -> Recipe:
    """What is known of a technique's recipe without the hub."""
    return Recipe(name=technique, set_by_service=technique_named(technique).set_by_service)


def find_recipe(aws: AwsClients, model: Model, technique: str, *, lora: bool, sequence_length: str | None) -> Recipe:
    if model.document is None:
        return unread_recipe(technique)
    usable = [entry for entry in model.document.get("RecipeCollection", ()) if entry.get("SmtjRecipeTemplateS3Uri")]
    entries = [entry for entry in usable if _hub_alias(entry) == technique_named(technique).hub_alias]
    if not entries:
        offered = ", ".join(sorted({_our_name(alias) for entry in usable if (alias := _hub_alias(entry))})) or "none"
        raise InvalidInputError(
            f"model: {model.hub_id} has no {technique} recipe in {aws.region} (it has: {offered}). Choose another."
        )
    entries = [entry for entry in entries if bool(entry.get("Peft")) == lora]
    if not entries:
        wanted, other = ("LORA", "FULL") if lora else ("FULL", "LORA")
        raise InvalidInputError(
            f"model: {model.hub_id} has no {wanted} recipe for {technique}. "
            f"Choose another, or set training_type={other!r}."
        )
    if sequence_length:
        lengths = sorted({entry["SequenceLength"] for entry in entries if entry.get("SequenceLength")}, key=_tokens)
        entries = [entry for entry in entries if entry.get("SequenceLength") == sequence_length]
        if not entries:
            raise InvalidInputError(
                f"{model.hub_id} has no {technique} recipe of sequence_length {sequence_length}. "
                f"Leave it out, or use one of: {', '.join(lengths) or 'none'}."
            )
    entry = min(entries, key=lambda entry: bool(entry.get("IsSubscriptionModel")))
    spec = read_spec(aws, entry)
    subscribed = next((other for other in entries if other.get("IsSubscriptionModel") and other is not entry), None)
    if spec is not None and subscribed:
        # A model may have a second recipe for subscribers, with more hyperparameters. The SDK lets them be set, but
        # sends none of their defaults.
        extra = _subscribers_spec(aws, subscribed)
        spec = {name: rule | {"default": None, "required": False} for name, rule in extra.items()} | spec
    return replace(unread_recipe(technique), spec=spec, sequence_tokens=_tokens(entry.get("SequenceLength")) or None)


def _hub_alias(entry: dict[str, Any]) -> str | None:
    return None if entry.get("Type") == EVALUATION else entry.get("CustomizationTechnique")


def _our_name(alias: str) -> str:
    technique = technique_of_hub_alias(alias)
    return technique.name if technique else alias


def _tokens(length: str | None) -> int:
    return int(match[1]) * 1024 if (match := re.fullmatch(r"(\d+)K", length or "")) else 0


def read_spec(aws: AwsClients, entry: dict[str, Any]) -> Spec | None:
    with unless_denied("the check of hyperparameters, and their defaults"):
        try:
            return _fetch_spec(aws, entry)
        except Exception as error:
            if error_code(error) not in {"NoSuchKey", "NoSuchBucket", "NoSuchAccessPoint"}:
                raise
            log.warning("The recipe's spec does not exist (%s), so its hyperparameters go unchecked.", error)
    return None


def _subscribers_spec(aws: AwsClients, entry: dict[str, Any]) -> Spec:
    """AWS does not say which error an account without a subscription gets, so any lasting error counts as that."""
    try:
        return _fetch_spec(aws, entry) or {}
    except Exception as error:
        if is_transient(error):
            raise
        log.debug("No subscription recipe: %r", error)
        return {}


def _fetch_spec(aws: AwsClients, entry: dict[str, Any]) -> Spec | None:
    uri = entry.get("SmtjOverrideParamsS3Uri", "")
    bucket, key = split_s3_uri(uri.replace("{customer_id}", aws.account) if "{customer_id}" in uri else uri)
    if not (is_s3_uri(uri) and bucket and key):
        return None
    return dict(json.load(aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"]))
