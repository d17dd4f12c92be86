"""Train in rounds until a model beats the one in use, for at most three rounds or $100."""

from airflow.sdk import DAG, Asset

from airflow_agentrft import (
    LatestModelOperator,
    ModelEvaluationOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    SFTOperator,
    until_passed,
)

ROOT = "{{ var.value.agentrft_s3_root }}"
TEST_ROWS = f"{ROOT}/data/test.jsonl"


def correct(row, answer):
    """Your reward. Its mean over the test rows is the metric `reward`."""
    return row["ground_truth"] in answer.split()


@until_passed(max_rounds=3)
def improve(model, scorer, baseline):
    sft = SFTOperator(
        task_id="sft",
        model=model,
        from_previous_round=True,
        training_dataset=f"{ROOT}/data/sft.jsonl",
        hyperparameters={"max_epochs": 1},
    )
    after = ModelEvaluationOperator(task_id="after", model=sft.output, evaluator=scorer, dataset=TEST_ROWS)
    QualityGateOperator(task_id="gate", scores=after.output, baseline=baseline, min_gain={"reward": 0.01})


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
    rounds = improve(in_use.output, scorer.output, before.output)
    # After the loop, `.output` stands for the last round, which is the one that passed.
    PromoteModelOperator(
        task_id="promote",
        model=rounds["sft"].output,
        scores=rounds["after"].output,
        outlets=[Asset("approved_model")],
    )
