import json

import pytest

from airflow_agentrft import CustomizationHook, DeleteEndpointOperator, DeployEndpointOperator
from tests.train.processes import workers

pytestmark = [pytest.mark.train, pytest.mark.timeout(900)]


def test_the_endpoint_answers_from_the_weights_that_were_trained(service, dag, run_dag, sft, weights):
    row = json.loads(service.read(f"s3://{service.bucket}/data/sft.jsonl").splitlines()[-1])
    heard = []
    with dag("serve") as serve:
        DeployEndpointOperator(
            task_id="deploy",
            model=sft.output,
            endpoint_name="rehearsed",
            smoke_test=lambda chat: heard.append(chat(row["prompt"])) or True,
        )
    with dag("delete") as delete:
        DeleteEndpointOperator(task_id="delete", endpoint_name="rehearsed")

    deployed = run_dag(serve).check()["deploy"].output
    cut_short = CustomizationHook(None).chat(deployed, row["prompt"], max_tokens=1)
    run_dag(delete).check()

    assert heard == weights.answers(sft.output, [row["prompt"]])
    assert heard[0].split()[0] in {"find", "open"}, "The base model does not know the sandbox's commands."
    assert (heard[0].startswith(cut_short), heard[0] != cut_short, workers()) == (True, True, [])
