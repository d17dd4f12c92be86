"""Train, score, and train on from there until the model beats the one in use, for at most three rounds or $100.

Loops came with Airflow 3.4. On Airflow 3.3 this file defines no DAG.
"""

from airflow.sdk import DAG, Asset, task_group

from airflow_agentrft import (
    LatestModelOperator,
    ModelEvaluationOperator,
    PromoteModelOperator,
    QualityGateOperator,
    SFTOperator,
)

ROOT = "{{ var.value.agentrft_s3_root }}"


def passed(loop):
    """Stop once the quality gate has passed a model."""
    return loop.result["passed"]


@task_group
def improve(baseline):
    sft = SFTOperator(
        task_id="sft",
        # `loop.previous` is what the gate returned in the round before.
        model="{{ loop.previous.model if loop.index > 1 else ti.xcom_pull('in_use') }}",
        training_dataset=f"{ROOT}/data/sft.jsonl",
        hyperparameters={"max_epochs": 1},
    )
    after = ModelEvaluationOperator(task_id="after", model=sft.output, benchmark="mmlu")
    QualityGateOperator(task_id="gate", scores=after.output, baseline=baseline, min_gain={"accuracy": 0.01})


if hasattr(improve, "loop"):
    with DAG(
        "train_until_better",
        doc_md=__doc__,
        schedule=None,
        tags=["agentrft"],
        default_args={
            "role": "{{ var.value.agentrft_role_arn }}",
            "s3_output_path": f"{ROOT}/output",
            "model_package_group": "{{ var.value.agentrft_model_package_group }}",
            "accept_eula": True,
            "max_run_cost": 100,  # US dollars, over all rounds.
            "retries": 2,
        },
    ):
        in_use = LatestModelOperator(task_id="in_use", fallback="{{ var.value.agentrft_model }}")
        before = ModelEvaluationOperator(task_id="before", model=in_use.output, benchmark="mmlu", reuse=True)
        rounds = before >> improve.partial(baseline=before.output).loop(max_iterations=3, until=passed)
        # After the loop, `.output` stands for the last round, which is the one that passed.
        PromoteModelOperator(
            task_id="promote",
            model=rounds["sft"].output,
            scores=rounds["after"].output,
            outlets=[Asset("approved_model")],
        )
