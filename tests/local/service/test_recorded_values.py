"""The local hub offers what real hub documents were recorded to offer, so a DAG that passes here finds it on AWS."""

import boto3
import pytest

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.lookups import resolve_model
from airflow_agentrft.jobs.requests.recipes import find_recipe

GPT_OSS, NOVA = "openai-reasoning-gpt-oss-20b", "nova-textgeneration-lite-v2"


@pytest.fixture
def aws(service):
    return AwsClients(boto3.Session())


def model(aws, hub_id):
    return resolve_model(aws, Arguments({"model": hub_id}, aws.region))


@pytest.mark.parametrize(
    ("hub_id", "lengths", "has_a_judge"),
    [
        (GPT_OSS, {"SFT": "4K", "DPO": "4K", "RLVR": "16K", "RLAIF": "16K", "MTRL": "64K"}, True),
        (NOVA, {"SFT": "32K", "RLVR": "8K", "MTRL": "32K"}, False),
    ],
)
def test_the_lora_recipes_and_their_lengths(aws, hub_id, lengths, has_a_judge):
    recipes = model(aws, hub_id).document["RecipeCollection"]

    assert {each["CustomizationTechnique"]: each["SequenceLength"] for each in recipes if "Peft" in each} == lengths
    assert ("LLMAJEvaluation" in [each.get("EvaluationType") for each in recipes]) is has_a_judge


def test_the_defaults_of_agent_training(aws):
    spec = find_recipe(aws, model(aws, GPT_OSS), "AgentRFT", lora=True, sequence_length=None).spec
    recorded = {"max_steps": 100, "max_epochs": 1, "global_batch_size": 128, "group_size": 8, "val_every": 10}

    assert {name: spec[name]["default"] for name in recorded} == recorded
    assert sorted(spec["global_batch_size"]["enum"]) == [32, 64, 128]
