"""Train in rounds until a model beats the one in use, for at most three rounds or $100.

Loops came with Airflow 3.4. On Airflow 3.3 this file defines no DAG.
"""

from airflow.sdk import DAG, Asset, task_group

from airflow_agentrft import (
    LatestModelOperator,
    ModelEvaluationOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    SFTOperator,
)

ROOT = "{{ var.value.agentrft_s3_root }}"
TEST_ROWS = f"{ROOT}/data/test.jsonl"


def correct(row, answer):
    """Your reward. Its mean over the test rows is the metric `reward`."""
    return row["ground_truth"] in answer.split()


@task_group
def improve(scorer, baseline):
    sft = SFTOperator(
        task_id="sft",
        # Round 1 starts from the model in use, and each later round from the model of the round before.
        model="{{ loop.previous.model if loop.index > 1 else ti.xcom_pull('in_use') }}",
        training_dataset=f"{ROOT}/data/sft.jsonl",
        hyperparameters={"max_epochs": 1},
    )
    after = ModelEvaluationOperator(task_id="after", model=sft.output, evaluator=scorer, dataset=TEST_ROWS)
    QualityGateOperator(task_id="gate", scores=after.output, baseline=baseline, min_gain={"reward": 0.01})


if hasattr(improve, "loop"):
    with DAG(
        "train_until_better",
        doc_md=__doc__,
        schedule=None,
        max_active_runs=1,
        tags=["agentrft"],
        default_args={
            "role": "{{ var.value.agentrft_role_arn }}",
            "lambda_role": "{{ var.value.agentrft_lambda_role_arn }}",
            "s3_output_path": f"{ROOT}/output",
            "model_package_group": "{{ var.value.agentrft_model_package_group }}",
            "accept_eula": True,
            "max_run_cost": 100,  # US dollars, over all rounds.
            "retries": 2,
        },
    ):
        scorer = RegisterEvaluatorOperator(task_id="scorer", name="correct", reward_function=correct, dataset=TEST_ROWS)
        in_use = LatestModelOperator(task_id="in_use", fallback="{{ var.value.agentrft_model }}")
        before = ModelEvaluationOperator(
            task_id="before", model=in_use.output, evaluator=scorer.output, dataset=TEST_ROWS, reuse=True
        )
        one_round = improve.partial(scorer=scorer.output, baseline=before.output)
        rounds = before >> one_round.loop(max_iterations=3, until=lambda loop: loop.result["passed"])
        # After the loop, `.output` stands for the last round, which is the one that passed.
        PromoteModelOperator(
            task_id="promote",
            model=rounds["sft"].output,
            scores=rounds["after"].output,
            outlets=[Asset("approved_model")],
        )
