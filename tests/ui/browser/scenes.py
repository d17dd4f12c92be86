"""The DAGs that the browser's tests need besides the examples."""

from airflow.sdk import DAG, task_group

from airflow_agentrft import (
    AgentRFTOperator,
    BestModelOperator,
    DeployEndpointOperator,
    JobSensor,
    ModelEvaluationOperator,
    PromoteModelOperator,
    QualityGateOperator,
    ReviewModelOperator,
    SFTOperator,
    WorseThanPeers,
)
from airflow_agentrft.runtime.compat import HAS_LOOPS

ROOT = "{{ var.value.agentrft_s3_root }}"
MODEL = "{{ var.value.agentrft_model }}"
SHARED = {
    "role": "{{ var.value.agentrft_role_arn }}",
    "s3_output_path": f"{ROOT}/output",
    "model_package_group": "{{ var.value.agentrft_model_package_group }}",
    "mlflow_resource_arn": "{{ var.value.agentrft_mlflow_arn }}",
    "poll_interval": 2,
    "retries": 2,
}
AGENT = {
    "model": MODEL,
    "training_dataset": f"{ROOT}/data/agent.jsonl",
    "agent_env": "{{ var.value.agentrft_agent_env }}",
    "checkpoint_package_group": "{{ var.value.agentrft_checkpoint_package_group }}",
}
STEPS = {"global_batch_size": 32, "max_steps": 30, "max_epochs": 30}
SFT = {"model": MODEL, "training_dataset": f"{ROOT}/data/sft.jsonl"}

with DAG("pooled", default_args=SHARED):
    AgentRFTOperator(task_id="train", pool="narrow", hyperparameters=STEPS, **AGENT)

with DAG("wide", default_args=SHARED):
    AgentRFTOperator(task_id="train", hyperparameters=STEPS, **AGENT)
    for number in range(120):
        SFTOperator(task_id=f"waiting_{number:03}", pool="closed", **SFT)

with DAG("endings", default_args=SHARED):
    starter = SFTOperator(task_id="starter", wait_for_completion=False, **SFT)
    sensor = JobSensor(task_id="sensor", job=starter.output["job_arn"])
    AgentRFTOperator(task_id="resumed", hyperparameters=STEPS, **AGENT | {"model": sensor.output})
    SFTOperator(task_id="empty", **SFT)

with DAG("sweep", default_args=SHARED):
    pruning = WorseThanPeers("rollout/reward/mean", after_steps=10)
    trials = AgentRFTOperator.partial(task_id="trial", stop_when=pruning, **AGENT).expand(
        hyperparameters=[STEPS | {"learning_rate": rate} for rate in (2e-5, 4e-5, 1e-4)]
    )
    BestModelOperator(task_id="best", trials=trials, metric="rollout/reward/mean")

with DAG("retrain", default_args=SHARED | {"max_run_cost": 200}):
    sft = SFTOperator(task_id="sft", hyperparameters={"max_epochs": 1}, **SFT)
    before = ModelEvaluationOperator(task_id="before", model=MODEL, benchmark="mmlu")
    after = ModelEvaluationOperator(task_id="after", model=sft.output, benchmark="mmlu")
    gate = QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, min_gain={"accuracy": 0.01})
    promote = PromoteModelOperator(task_id="promote", model=sft.output, scores=after.output)
    gate >> promote
    DeployEndpointOperator(task_id="deploy", model=promote.output, endpoint_name="support")

with DAG("release", default_args=SHARED):
    scores = {"reward": "{{ dag_run.conf.reward }}"}
    promote = PromoteModelOperator(task_id="promote", model="{{ dag_run.conf.model }}", scores=scores)
    DeployEndpointOperator(task_id="deploy", model=promote.output, endpoint_name="billing")

with DAG("reviewed", default_args=SHARED):
    candidate = "{{ dag_run.conf.package }}"
    before = ModelEvaluationOperator(task_id="before", model=MODEL, benchmark="math")
    after = ModelEvaluationOperator(task_id="after", model=candidate, benchmark="math")
    rules = {"min_gain": {"math_exact_match": 0.01}, "slices": ["subtask"]}
    gate = QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, **rules)
    review = gate >> ReviewModelOperator(task_id="review", model=candidate)
    promote = review >> PromoteModelOperator(task_id="promote", model=candidate)
    DeployEndpointOperator(task_id="deploy", model=promote.output, endpoint_name="reviewed")

if HAS_LOOPS:

    @task_group
    def rounds():
        AgentRFTOperator(task_id="train", hyperparameters=STEPS, **AGENT)

    with DAG("looped", default_args=SHARED):
        rounds.loop(max_iterations=2)
