"""Rows and files that verl would stumble on are refused before its GPUs start."""

import ast
import io
import json
from pathlib import Path

import boto3
import pyarrow as pa
import pytest
from pyarrow import parquet

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.verl.request import verl_job
from airflow_agentrft.jobs.requests.verl.rows import SCORED_SOURCES

ROW = {"prompt": [{"role": "user", "content": "é?"}], "data_source": "math", "reward_model": {"ground_truth": "2"}}
OWN_REWARD = {"reward.custom_reward_function.path": "/opt/ml/input/data/code/reward.py"}


@pytest.fixture
def build(service):
    def run(rows, config=None, name="rows.jsonl", **changes):
        given = {
            "model": "Qwen/Qwen3-8B",
            "training_dataset": service.put(f"s3://acme/{name}", rows),
            "training_image": "verl",
            "instance_type": "ml.g5.xlarge",
            "instance_count": 1,
            "role": service.role_arn,
            "s3_output_path": service.output_path,
            "channels": {"code": service.put("s3://acme/code/reward.py", "pass")},
            "config": {"data.train_batch_size": 2, "actor_rollout_ref.actor.ppo_mini_batch_size": 2} | (config or {}),
        }
        return verl_job(AwsClients(boto3.Session()), Arguments(given | changes, service.region), str, Path())

    return run


@pytest.mark.parametrize(
    ("rows", "config", "words"),
    [
        ([ROW], {}, "1 rows, fewer than one batch of 2"),
        ([ROW] * 3, {"data.train_max_samples": 1}, "keeps 1 rows"),
        ([ROW, ROW | {"data_source": "our/quiz"}], {}, "line 2: verl has no reward for the data_source 'our/quiz'"),
        ([ROW, ROW | {"data_source": None}], OWN_REWARD, "'data_source' must name"),
        ([ROW, ROW | {"prompt": "1 + 1?"}], {}, "list of messages"),
        ([ROW] * 2, {"data.prompt_key": "question"}, "'question' must be"),
        ([ROW, ROW | {"reward_model": {"answer": "2"}}], OWN_REWARD, "ground_truth"),
        (json.dumps(ROW) + "\n{", {}, "line 2: it is not a JSON object"),
        ((json.dumps(ROW) + "\n").encode("utf-16"), {}, "UTF-16.*Save it as"),
        ([ROW] * 2, {"reward.custom_reward_function.path": "/opt/ml/input/data/code/rward.py"}, "has no rward.py"),
        ([ROW] * 2, {"reward.custom_reward_function.path": "/opt/ml/input/data/src/reward.py"}, "channel 'src'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 70 else "",
)
def test_refused(build, rows, config, words):
    with pytest.raises(InvalidInputError, match=words):
        build(rows, config)


@pytest.mark.parametrize(
    ("row", "config"),
    [
        (ROW | {"data_source": "aime2025"}, {}),
        (ROW | {"data_source": "our/quiz", "reward_model": {"ground_truth": None}}, OWN_REWARD),
        ({"prompt": ROW["prompt"]}, {"reward.reward_model.enable": True}),
        ({"anything": 1}, {"data.custom_cls.path": "/app/data.py"}),
    ],
)
def test_accepted(build, row, config):
    assert build([row] * 2, config).uploads


def test_each_format_that_verl_reads_is_read(build):
    table = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist([ROW] * 2), table)
    lines = (json.dumps(ROW, ensure_ascii=False) + "\r\n") * 2
    files = {
        "a.parquet": table.getvalue(),
        "b.json": json.dumps([ROW] * 2, indent=1),
        "c.json": lines.encode("utf-8-sig"),
    }
    for name, content in files.items():
        assert build(content, name=name).uploads
        with pytest.raises(InvalidInputError, match="has 2 rows"):
            build(content, {"data.train_batch_size": 4}, name)


def test_a_validation_set_is_checked_and_the_check_can_be_turned_off(build, service):
    empty = service.put("s3://acme/empty.jsonl")
    with pytest.raises(InvalidInputError, match="validation_dataset has no rows"):
        build([ROW] * 2, validation_dataset=empty)
    assert build([ROW], validation_dataset=empty, check_dataset=False).uploads


def test_the_scored_sources_are_those_in_verls_source(verl_configs):
    source = ast.parse((verl_configs.parents[1] / "utils/reward_score/__init__.py").read_text())
    tests = [
        node for node in ast.walk(source) if isinstance(node, ast.Compare) and ast.unparse(node.left) == "data_source"
    ]
    named = {node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)}
    assert named == SCORED_SOURCES
