"""Train the model behind your own tool-calling agent, and check that it beats the base model on unseen orders.

The agent is `agents/order_agent.py`. It runs outside Airflow, and the Variable `agentrft_order_agent` holds its ARN.
"""

import json

from airflow.sdk import DAG, task

from airflow_agentrft import AgentEvaluationOperator, AgentRFTOperator, CustomizationHook, QualityGateOperator

ROOT = "{{ var.value.agentrft_s3_root }}"
BASE_MODEL = "{{ var.value.agentrft_model }}"


@task
def write_tasks(uri: str, first_order: int, count: int) -> str:
    """One row for each task. The agent is sent the row's `prompt`, and nothing else of it."""
    rows = (json.dumps({"prompt": f"Where is order {first_order + number}?"}) for number in range(count))
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    CustomizationHook().client("s3").put_object(Bucket=bucket, Key=key, Body="\n".join(rows).encode())
    return uri


with DAG(
    "own_agent",
    doc_md=__doc__,
    schedule=None,
    tags=["agentrft"],
    default_args={
        "role": "{{ var.value.agentrft_role_arn }}",
        "s3_output_path": f"{ROOT}/output",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "mlflow_resource_arn": "{{ var.value.agentrft_mlflow_arn }}",
        "agent_env": "{{ var.value.agentrft_order_agent }}",
        "accept_eula": True,
        "retries": 2,
    },
):
    train = write_tasks.override(task_id="train_tasks")(f"{ROOT}/orders/train.jsonl", 1000, 128)
    held_out = write_tasks.override(task_id="held_out_tasks")(f"{ROOT}/orders/held-out.jsonl", 5000, 32)

    rft = AgentRFTOperator(
        task_id="rft",
        model=BASE_MODEL,
        training_dataset=train,
        checkpoint_package_group="{{ var.value.agentrft_checkpoint_package_group }}",
        hyperparameters={"global_batch_size": 32, "group_size": 4, "max_steps": 4},
    )
    before = AgentEvaluationOperator(task_id="score_base", model=BASE_MODEL, dataset=held_out)
    after = AgentEvaluationOperator(task_id="score_trained", model=rft.output, dataset=held_out)
    QualityGateOperator(
        task_id="gate", scores=after.output, baseline=before.output, min_gain={"eval/reward/mean": 0.01}
    )
