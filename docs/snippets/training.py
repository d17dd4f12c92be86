"""Two stages of training, and jobs that one task starts and another waits for."""

# [START chain]
from airflow.sdk import DAG

from airflow_agentrft import DPOOperator, JobSensor, SFTOperator

BASE = "openai-reasoning-gpt-oss-20b"
shared = {
    "role": "arn:aws:iam::123456789012:role/agentrft-job",
    "s3_output_path": "s3://acme/out",
    "model_package_group": "support",
    "retries": 2,
}

with DAG("preferences", default_args=shared):
    sft = SFTOperator(
        task_id="sft", model=BASE, training_dataset="s3://acme/sft.jsonl", hyperparameters={"max_epochs": 2}
    )
    DPOOperator(task_id="dpo", model=sft.output, training_dataset="s3://acme/dpo.jsonl")
# [END chain]

# [START sensor]
with DAG("in_two_steps", default_args=shared):
    start = SFTOperator(task_id="start", model=BASE, training_dataset="s3://acme/sft.jsonl", wait_for_completion=False)
    JobSensor(task_id="wait", job=start.output["job_arn"], timeout=6 * 3600)
# [END sensor]
