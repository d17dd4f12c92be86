"""Train a small model on a large one's right answers.

Approve it if it is no more than 5 points worse than the large one, and beats the small model in use.
"""

from airflow.sdk import DAG

from airflow_agentrft import (
    LatestModelOperator,
    ModelEvaluationOperator,
    PrepareDatasetOperator,
    PromoteModelOperator,
    QualityGateOperator,
    RegisterEvaluatorOperator,
    SFTOperator,
)

ROOT = "{{ var.value.agentrft_s3_root }}"
TEACHER, STUDENT = "{{ var.value.agentrft_model }}", "{{ var.value.agentrft_small_model }}"
shared = {
    "role": "{{ var.value.agentrft_role_arn }}",
    "lambda_role": "{{ var.value.agentrft_lambda_role_arn }}",
    "model_package_group": "{{ var.value.agentrft_model_package_group }}-small",
    "s3_output_path": f"{ROOT}/output",
    "destination": f"{ROOT}/prepared/small",
    "accept_eula": True,
    "max_run_cost": 200,  # US dollars, over all of a run's jobs and tries.
    "retries": 2,
}


def names_the_queue(row, answer):
    return row["ground_truth"].casefold() in answer.casefold()


with DAG("smaller_model", max_active_runs=1, default_args=shared):
    tickets = PrepareDatasetOperator(
        task_id="tickets", sources=f"{ROOT}/tickets/", technique="evaluation", split={"train": 0.6, "test": 0.4}
    )
    train, test = tickets.output["train"], tickets.output["test"]
    scorer = RegisterEvaluatorOperator(task_id="scorer", name="queue", reward_function=names_the_queue, dataset=test)

    # An evaluation keeps each answer with its score, so this one writes the student's training data.
    teaching = {"model": TEACHER, "evaluator": scorer.output, "reuse": True}  # Pay once for the same prompts.
    answers = ModelEvaluationOperator(task_id="answers", dataset=train, **teaching)
    good = PrepareDatasetOperator(
        task_id="good",
        sources=answers.output["rows_uri"],
        technique="SFT",
        transform=lambda row: row if row["scores"]["reward"] == 1 else None,
    )
    sft = SFTOperator(task_id="sft", model=STUDENT, training_dataset=good.output["train"])

    teacher = ModelEvaluationOperator(task_id="teacher", dataset=test, **teaching)
    student = ModelEvaluationOperator(task_id="student", model=sft.output, evaluator=scorer.output, dataset=test)
    gate = QualityGateOperator(
        task_id="gate", scores=student.output, baseline=teacher.output, min_gain={"reward": -0.05}
    )

    in_use = LatestModelOperator(task_id="in_use", fallback=STUDENT)
    before = ModelEvaluationOperator(task_id="before", model=in_use.output, evaluator=scorer.output, dataset=test)
    better = QualityGateOperator(
        task_id="better", scores=student.output, baseline=before.output, min_gain={"reward": 0}
    )
    gate >> better >> PromoteModelOperator(task_id="promote", model=sft.output, scores=student.output)
