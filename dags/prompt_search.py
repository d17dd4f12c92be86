"""Search for a better prompt with GEPA, then compare it with the first one on tasks that the search never saw.

If nothing answers at their local addresses, the run starts the example sandbox and a simulated model, and stops them
afterwards. The simulated model is a script, so its scores show that the pieces fit and nothing more.
"""

from airflow.sdk import DAG, task

from airflow_agentrft import (
    GEPAOperator,
    MaxMetricCalls,
    QualityGateOperator,
    SandboxRolloutOperator,
    SandboxSensor,
    ScoreThreshold,
)

SANDBOX, MODEL = "agentrft_sandbox", "agentrft_model_endpoint"
OWNER = "{{ dag.dag_id }}/{{ run_id }}"
FOLDER = "{{ var.value.agentrft_s3_root }}/prompt-search/{{ run_id }}"
FIRST_PROMPTS = {"system": "Play the game."}


@task
def start(module: str, conn_id: str, run: str) -> bool:
    from airflow_agentrft.local.on_demand import start_unless_running

    return start_unless_running(module, conn_id, run)


@task
def stop(conn_id: str, run: str) -> bool:
    from airflow_agentrft.local.on_demand import stop_if_started

    return stop_if_started(conn_id, run)


with DAG(
    "prompt_search",
    doc_md=__doc__,
    schedule=None,
    max_active_runs=1,  # Otherwise the run that started a server could stop it under another.
    tags=["agentrft"],
    default_args={"sandbox_conn_id": SANDBOX, "env_type": "boxes", "model_conn_id": MODEL, "model_name": "player"},
):
    sandbox = start.override(task_id="start_sandbox")("airflow_agentrft.local.sandbox", SANDBOX, OWNER)
    model = start.override(task_id="start_model")("airflow_agentrft.local.model", MODEL, OWNER)
    healthy = SandboxSensor(task_id="sandbox_healthy")

    # [START search]
    search = GEPAOperator(
        task_id="search",
        prompts=FIRST_PROMPTS,
        reflection_model="reflector",
        val_split="train",  # This keeps the `val` tasks unseen, for the comparison afterwards.
        max_tasks=16,
        stop_when=ScoreThreshold("best_score_on_valset", 1.0) | MaxMetricCalls(300),
        state_uri=f"{FOLDER}/search.state",
        mlflow_resource_arn="{{ var.value.agentrft_mlflow_arn }}",
        retries=2,
    )
    # [END search]
    # [START play]
    before = SandboxRolloutOperator(task_id="play_first", prompts=FIRST_PROMPTS, transcripts=f"{FOLDER}/first.jsonl")
    after = SandboxRolloutOperator(task_id="play_best", prompts=search.output, transcripts=f"{FOLDER}/best.jsonl")
    QualityGateOperator(
        task_id="gate", scores=after.output, baseline=before.output, min_gain={"eval/reward/mean": 0.05}
    )
    # [END play]

    [sandbox, model] >> healthy >> [search, before]
    [before, after] >> stop.override(task_id="stop_sandbox")(SANDBOX, OWNER).as_teardown(setups=sandbox)
    [before, after] >> stop.override(task_id="stop_model")(MODEL, OWNER).as_teardown(setups=model)
