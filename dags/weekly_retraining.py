"""Train on the support chats every week, and approve the result only if it beats the model in use.

`on_new_model` then serves it. Trigger this DAG with `review` ticked to have a person decide as well.
"""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, CronTriggerTimetable, Param
from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft import (
    LatestModelOperator,
    ModelEvaluationOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    ReviewModelOperator,
    SFTOperator,
    run_summary,
)

ROOT = "{{ var.value.agentrft_s3_root }}"


def resolved(row, answer):
    """Whether the answer says what the support team said. It runs in Lambda, and its mean is the metric `reward`."""
    return row["ground_truth"].casefold() in answer.casefold()


def skip_unless_asked(context):
    if not context["params"]["review"]:
        raise AirflowSkipException("This run asks for no review.")


def send_message(context):
    """Writes to the task's log. Hand the same text to a notifier to send it to Slack or by email."""
    context["task"].log.info("%s", run_summary(context)["markdown"])


with DAG(
    "weekly_retraining",
    doc_md=__doc__,
    # With a start_date, unpausing the DAG would at once start last Monday's run, and pay for it.
    schedule=CronTriggerTimetable("0 2 * * MON", timezone="Europe/Amsterdam", run_immediately=timedelta(minutes=10)),
    max_active_runs=1,
    params={"review": Param(False, type="boolean", title="Ask a person before the model is approved")},
    tags=["agentrft"],
    default_args={
        "role": "{{ var.value.agentrft_role_arn }}",
        "s3_output_path": f"{ROOT}/output",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "accept_eula": True,
        "max_run_cost": 200,  # US dollars, over all of a run's jobs and tries.
        "retries": 2,
    },
):
    data = PrepareDatasetOperator(
        task_id="data",
        sources=f"{ROOT}/chats/*.jsonl",
        technique="SFT",
        destination=f"{ROOT}/prepared",
        split={"train": 0.8, "test": 0.2},
        max_bad_share=0.01,
        skip_if_unchanged=True,
    )
    scorer = RegisterEvaluatorOperator(
        task_id="scorer",
        name="resolved",
        reward_function=resolved,
        lambda_role="{{ var.value.agentrft_lambda_role_arn }}",
        dataset=data.output["test"],  # It is tried on these rows before a job pays for it.
    )
    sft = SFTOperator(
        task_id="sft",
        model="{{ var.value.agentrft_model }}",
        training_dataset=data.output["train"],
        hyperparameters={"max_epochs": 1},
    )
    scorer >> sft

    # Both models are scored afresh, so that a change in the data cannot pass for a gain.
    # A first run is compared with the base model.
    in_use = LatestModelOperator(task_id="in_use", fallback="{{ var.value.agentrft_model }}")
    scoring = {"evaluator": scorer.output, "dataset": data.output["test"]}
    before = ModelEvaluationOperator(task_id="before", model=in_use.output, **scoring)
    after = ModelEvaluationOperator(task_id="after", model=sft.output, **scoring)

    gate = QualityGateOperator(
        task_id="gate",
        scores=after.output,
        baseline=before.output,
        floors={"reward": 0.3},
        min_gain={"reward": 0.01},
        slices=["topic"],  # A field of the chats. No topic may get worse.
    )
    review = ReviewModelOperator(task_id="review", model=sft.output, pre_execute=skip_unless_asked)
    promote = PromoteModelOperator(
        task_id="promote",
        model=sft.output,
        scores=after.output,
        outlets=[Asset("approved_model")],
        trigger_rule="none_failed_min_one_success",  # Most runs skip `review`.
    )
    # As a teardown it also runs after a rejection or a failure, and does not decide the run's state.
    message = EmptyOperator(task_id="message", on_success_callback=send_message).as_teardown()
    gate >> review >> promote >> message
