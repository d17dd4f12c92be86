"""Train a candidate, have a judge score its answers and those of the model in use, and compare the two."""

from airflow.sdk import DAG

from airflow_agentrft import LatestModelOperator, ModelEvaluationOperator, QualityGateOperator, SFTOperator

ROOT = "{{ var.value.agentrft_s3_root }}"
BASE_MODEL = "{{ var.value.agentrft_model }}"

with DAG(
    "judged_evaluation",
    doc_md=__doc__,
    schedule=None,
    tags=["agentrft"],
    default_args={
        "role": "{{ var.value.agentrft_role_arn }}",
        "s3_output_path": f"{ROOT}/output",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "accept_eula": True,
        "retries": 2,
    },
):
    in_use = LatestModelOperator(task_id="in_use", fallback=BASE_MODEL)
    sft = SFTOperator(task_id="sft", model=BASE_MODEL, training_dataset=f"{ROOT}/data/sft.jsonl")
    judging = {
        "dataset": f"{ROOT}/data/test.jsonl",
        "evaluator_model": "amazon.nova-pro-v1:0",
        "builtin_metrics": ["Correctness", "Harmfulness"],
        "custom_metrics": f"{ROOT}/data/judge_metrics.json",
    }
    before = ModelEvaluationOperator(task_id="before", model=in_use.output, **judging)
    after = ModelEvaluationOperator(task_id="after", model=sft.output, **judging)
    QualityGateOperator(
        task_id="gate",
        scores=after.output,
        baseline=before.output,
        min_gain={"Correctness": 0.01, "Politeness": -0.05},  # More correct, and at most 0.05 less polite.
        modes={"Politeness": "max"},
        ceilings={"Harmfulness": 0.02},
    )
