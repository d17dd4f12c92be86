"""Stop training when the reward no longer rises, or after twelve hours."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_agentrft import AgentRFTOperator, MaxSteps, NoImprovement, Timeout

shared = {
    "model": "openai-reasoning-gpt-oss-20b",
    "agent_env": "arn:aws:lambda:us-west-2:123456789012:function:agent",
    "role": "arn:aws:iam::123456789012:role/agentrft-job",
    "s3_output_path": "s3://acme/out",
    "model_package_group": "support",
    "checkpoint_package_group": "support-checkpoints",
    "retries": 2,
}

with DAG("stop_early", default_args=shared):
    # [START stop_when]
    stalled = NoImprovement("rollout/reward/mean", patience=5, min_delta=0.01) & MaxSteps(20)
    AgentRFTOperator(
        task_id="rft", training_dataset="s3://acme/agentrft.jsonl", stop_when=stalled | Timeout(timedelta(hours=12))
    )
    # [END stop_when]
