"""Retrain on a gateway's logs every week, and approve the result only if it beats the model in use.

`on_new_model` then serves it. Trigger this DAG with `review` ticked to have a person decide as well.
"""

from datetime import timedelta

from airflow.sdk import DAG, Asset, CronTriggerTimetable

from airflow_agentrft import (
    DPOOperator,
    LatestModelOperator,
    ModelEvaluationOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    ReviewModelOperator,
    RunSummaryOperator,
    SFTOperator,
)

ROOT, BASE = "{{ var.value.agentrft_s3_root }}", "{{ var.value.agentrft_model }}"
# With `run_immediately`, unpausing the DAG does not start last Monday's run and pay for it.
MONDAYS = CronTriggerTimetable("0 2 * * MON", timezone="UTC", run_immediately=timedelta(minutes=10))
shared = {
    "role": "{{ var.value.agentrft_role_arn }}",
    "lambda_role": "{{ var.value.agentrft_lambda_role_arn }}",
    "model_package_group": "{{ var.value.agentrft_model_package_group }}",
    "s3_output_path": f"{ROOT}/output",
    "accept_eula": True,
    "max_run_cost": 200,  # US dollars, over all of a run's jobs and tries.
    "reuse": True,  # A stage whose model and rows have not changed is not paid for again.
    "retries": 2,
}


def resolved(row, answer):
    """Whether the answer says what the logged one said. It runs in Lambda, and its mean is the metric `reward`."""
    return row["ground_truth"].casefold() in answer.casefold()


with DAG("weekly_retraining", schedule=MONDAYS, max_active_runs=1, params={"review": False}, default_args=shared):
    logs = {"sources": f"{ROOT}/chats/", "since": "90d", "destination": f"{ROOT}/prepared", "max_bad_share": 0.01}
    splits = {"split": {"train": 0.8, "test": 0.2}, "split_by": "session_id"}
    data = PrepareDatasetOperator(task_id="data", technique="SFT", skip_if_unchanged=True, **logs, **splits)
    test = data.output["test"]
    votes = PrepareDatasetOperator(task_id="votes", technique="DPO", pairs_from="vote", exclude=test, **logs)
    scorer = RegisterEvaluatorOperator(task_id="scorer", name="resolved", reward_function=resolved, dataset=test)

    sft = SFTOperator(task_id="sft", model=BASE, training_dataset=data.output["train"])
    dpo = DPOOperator(task_id="dpo", model=sft.output, training_dataset=votes.output["train"], optional=True)
    [votes, scorer] >> sft  # Find a fault in either before paying for a job.

    in_use = LatestModelOperator(task_id="in_use", fallback=BASE)
    before = ModelEvaluationOperator(task_id="before", model=in_use.output, evaluator=scorer.output, dataset=test)
    sft >> before  # If the data cannot be trained on, pay for no evaluation either.
    after = ModelEvaluationOperator(task_id="after", model=dpo.output, evaluator=scorer.output, dataset=test)
    gate = QualityGateOperator(
        task_id="gate", scores=after.output, baseline=before.output, min_gain={"reward": 0.01}, slices=["topic"]
    )
    review = ReviewModelOperator(task_id="review", model=dpo.output, ask="{{ params.review }}")
    promote = PromoteModelOperator(
        task_id="promote", model=dpo.output, scores=after.output, outlets=[Asset("approved_model")]
    )
    gate >> review >> promote >> RunSummaryOperator(task_id="summary")
