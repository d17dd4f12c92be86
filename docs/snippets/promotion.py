"""Train a model, compare it with the one in use, ask a person, promote it, and tell the team."""

from airflow.sdk import DAG, Asset, AssetWatcher

from airflow_agentrft import (
    LatestModelOperator,
    ModelEvaluationOperator,
    ModelInUseTrigger,
    PromoteModelOperator,
    QualityGateOperator,
    ReviewModelOperator,
    RunSummaryOperator,
    SFTOperator,
)

BASE = "openai-reasoning-gpt-oss-20b"
shared = {
    "role": "arn:aws:iam::123456789012:role/agentrft-job",
    "s3_output_path": "s3://acme/out",
    "model_package_group": "support",
}

with DAG("retrain", schedule="@weekly", max_active_runs=1, params={"review": True}, default_args=shared):
    sft = SFTOperator(task_id="sft", model=BASE, training_dataset="s3://acme/sft.jsonl")

    # [START evaluations]
    in_use = LatestModelOperator(task_id="in_use", fallback=BASE)
    before = ModelEvaluationOperator(task_id="before", model=in_use.output, benchmark="mmlu", reuse=True)
    after = ModelEvaluationOperator(task_id="after", model=sft.output, benchmark="mmlu")
    # [END evaluations]

    # [START gate]
    gate = QualityGateOperator(
        task_id="gate", scores=after.output, baseline=before.output, min_gain={"accuracy": 0.01}, slices=["subtask"]
    )
    # [END gate]

    # [START promote]
    promote = PromoteModelOperator(task_id="promote", model=sft.output, scores=after.output, outlets=[Asset("model")])
    gate >> promote
    # [END promote]

    # [START review]
    gate >> ReviewModelOperator(task_id="review", model=sft.output, ask="{{ params.review }}") >> promote
    # [END review]

    # [START tell]
    promote >> RunSummaryOperator(task_id="summary")
    # [END tell]

# [START watcher]
watcher = AssetWatcher(name="support_registry", trigger=ModelInUseTrigger("support"))

with DAG("on_any_change", schedule=[Asset("support_in_use", watchers=[watcher])]):
    LatestModelOperator(task_id="in_use", model_package_group="support")
# [END watcher]
