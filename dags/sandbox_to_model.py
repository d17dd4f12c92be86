"""Train an agent on a sandbox's tasks with AgentRFT, and check that it beats the base model on tasks it has not seen.

The agent is the bridge, pointed at the same sandbox. If nothing answers at the sandbox's local address, the run starts
the example sandbox and stops it afterwards.
"""

from airflow.sdk import DAG, task

from airflow_agentrft import (
    AgentEvaluationOperator,
    AgentRFTOperator,
    QualityGateOperator,
    SandboxDatasetOperator,
    SandboxSensor,
)

SANDBOX = "agentrft_sandbox"
OWNER = "{{ dag.dag_id }}/{{ run_id }}"
ROOT = "{{ var.value.agentrft_s3_root }}"
BASE_MODEL = "{{ var.value.agentrft_model }}"
BATCH_SIZE = 32


@task
def start_sandbox(run: str) -> bool:
    from airflow_agentrft.local.on_demand import start_unless_running

    return start_unless_running("airflow_agentrft.local.sandbox", SANDBOX, run)


@task
def stop_sandbox(run: str) -> bool:
    from airflow_agentrft.local.on_demand import stop_if_started

    return stop_if_started(SANDBOX, run)


with DAG(
    "sandbox_to_model",
    doc_md=__doc__,
    schedule=None,
    max_active_runs=1,  # Otherwise the run that started the sandbox could stop it under another.
    tags=["agentrft"],
    default_args={
        "sandbox_conn_id": SANDBOX,
        "env_type": "boxes",
        "role": "{{ var.value.agentrft_role_arn }}",
        "s3_output_path": f"{ROOT}/output",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "mlflow_resource_arn": "{{ var.value.agentrft_mlflow_arn }}",
        "agent_env": "{{ var.value.agentrft_agent_env }}",
        "accept_eula": True,
        "retries": 2,
    },
):
    started = start_sandbox(OWNER)
    # [START train]
    healthy = SandboxSensor(task_id="sandbox_healthy")

    folder = ROOT + "/sandbox/{{ run_id | replace(':', '') | replace('+', '') }}"
    train = SandboxDatasetOperator(
        task_id="train_tasks", split="train", destination=f"{folder}/train.jsonl", min_rows=2 * BATCH_SIZE
    )
    held_out = SandboxDatasetOperator(task_id="held_out_tasks", split="val", destination=f"{folder}/val.jsonl")

    rft = AgentRFTOperator(
        task_id="rft",
        model=BASE_MODEL,
        training_dataset=train.output,
        checkpoint_package_group="{{ var.value.agentrft_checkpoint_package_group }}",
        hyperparameters={"global_batch_size": BATCH_SIZE, "group_size": 4, "max_steps": 10, "max_epochs": 5},
    )
    healthy >> [train, held_out]
    # [END train]
    before = AgentEvaluationOperator(task_id="score_base", model=BASE_MODEL, dataset=held_out.output)
    after = AgentEvaluationOperator(task_id="score_trained", model=rft.output, dataset=held_out.output)
    QualityGateOperator(
        task_id="gate", scores=after.output, baseline=before.output, min_gain={"eval/reward/mean": 0.01}
    )

    started >> healthy
    [before, after] >> stop_sandbox(OWNER).as_teardown(setups=started)
