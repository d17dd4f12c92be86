"""Fine-tune at several learning rates, drop the trials that fall behind, score the others, and pick the best.

The pool keeps the sweep within the account's job quota. It must count deferred tasks:
`airflow pools set agentrft_jobs 2 "SageMaker jobs" --include-deferred`
"""

from airflow.sdk import DAG, task_group

from airflow_agentrft import BestModelOperator, ModelEvaluationOperator, SFTOperator, WorseThanPeers

ROOT = "{{ var.value.agentrft_s3_root }}"
POOL = "agentrft_jobs"

with DAG(
    "learning_rate_sweep",
    doc_md=__doc__,
    schedule=None,
    tags=["agentrft"],
    default_args={
        "role": "{{ var.value.agentrft_role_arn }}",
        "s3_output_path": f"{ROOT}/output",
        "model_package_group": "{{ var.value.agentrft_model_package_group }}",
        "mlflow_resource_arn": "{{ var.value.agentrft_mlflow_arn }}",
        "accept_eula": True,
        "max_run_cost": 200,
        "retries": 2,
    },
):

    @task_group
    def trial(learning_rate):
        sft = SFTOperator(
            task_id="sft",
            model="{{ var.value.agentrft_model }}",
            training_dataset=f"{ROOT}/data/sft.jsonl",
            hyperparameters={"learning_rate": learning_rate},
            stop_when=WorseThanPeers("total_loss", after_steps=30),
            on_stop="skip",
            pool=POOL,
        )
        return ModelEvaluationOperator(task_id="score", model=sft.output, benchmark="mmlu", pool=POOL).output

    # The likeliest winner goes first, since a trial is compared only with those that have reached its step.
    BestModelOperator(task_id="best", trials=trial.expand(learning_rate=[1e-4, 5e-5, 1e-5]), metric="accuracy")
