"""Where the example DAGs are, and what they expect to find in the account and in Airflow."""

from itertools import count
from pathlib import Path
from typing import Any

from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.local.sandbox import Boxes
from airflow_agentrft.local.service import Call, LocalService, Outcome

POOLS = [{"name": "agentrft_jobs", "slots": 2, "include_deferred": True}]
CHATS_A_DAY = 60
_EXCHANGES = (
    ("Where is order {}?", "Order {} is on its way."),
    ("Please cancel order {}.", "Order {} is cancelled."),
    ("Order {} arrived broken.", "We are sending order {} again."),
)
_FIRST_DAYS = 3
_OWN_AGENT_JOBS = "own-agent-rft"
_WEEKLY_JOBS = "weekly-retraining-sft"


def examples_folder() -> Path:
    """The copy that a wheel carries, or `dags/` in a checkout."""
    local = Path(__file__).resolve().parents[1]
    in_checkout = local.parents[1] / "dags"
    return local / "example_dags" if (local / "example_dags").is_dir() else in_checkout


def order_agent_arn(service: LocalService) -> str:
    return service.agent_arn.replace("local_agent", "order_agent")


def seed_examples(service: LocalService) -> dict[str, str]:
    """Upload the examples' datasets, and return the Variables that point them at this service."""
    root = f"s3://{service.bucket}"
    for technique in ("SFT", "DPO", "RLVR", "RLAIF"):
        service.put(f"{root}/data/{technique.lower()}.jsonl", service.read(service.datasets[technique]))
    for name, split in (("agent", "train"), ("agent-eval", "val")):
        rows = [{"prompt": Task("boxes", task_id).to_prompt()} for task_id in Boxes.task_ids(split)]
        service.put(f"{root}/data/{name}.jsonl", rows)
    for day in range(_FIRST_DAYS):
        add_day_of_chats(service, day)
    return {
        "agentrft_role_arn": service.role_arn,
        "agentrft_lambda_role_arn": service.role_arn,
        "agentrft_s3_root": root,
        "agentrft_model": service.model,
        "agentrft_model_package_group": service.group,
        "agentrft_checkpoint_package_group": service.checkpoint_group,
        "agentrft_mlflow_arn": service.mlflow_app_arn,
        "agentrft_agent_env": service.agent_arn,
        "agentrft_order_agent": order_agent_arn(service),
        "agentrft_stop_orphans": "false",
        "agentrft_reward_model_id": "openai.gpt-oss-120b-1:0",
        "agentrft_verl_image": f"{service.account_id}.dkr.ecr.{service.region}.amazonaws.com/verl:0.9.1",
    }


def add_day_of_chats(service: LocalService, day: int) -> None:
    """Made-up support chats, one file a day, for the weekly example to train on."""
    rows = []
    for order in range(1000 + day * CHATS_A_DAY, 1000 + (day + 1) * CHATS_A_DAY):
        question, answer = _EXCHANGES[order % len(_EXCHANGES)]
        rows.append({"prompt": question.format(order), "completion": answer.format(order)})
    service.put(f"s3://{service.bucket}/chats/day-{day:03}.jsonl", rows)


def script_weekly_runs(service: LocalService) -> None:
    """Without this, a second run would find no new chats, or would train the same simulated model and tie."""
    service.script(Outcome(quality=0.8), Outcome(quality=0.95), name=_WEEKLY_JOBS, kind="SFT")
    days = count(_FIRST_DAYS)

    def let_a_day_pass(call: Call) -> None:
        if (call.job_name or "").startswith(_WEEKLY_JOBS):
            add_day_of_chats(service, next(days))

    service.after("CreateTrainingJob", let_a_day_pass)


def script_own_agent(service: LocalService) -> None:
    """Four simulated steps fix three of the 16 tasks that the demo plays, too few for a gate to tell from luck."""

    def script_next(call: Call | None = None) -> None:
        if call is None or (call.job_name or "").startswith(_OWN_AGENT_JOBS):
            service.script(Outcome(quality=0.9), name=_OWN_AGENT_JOBS, kind="AgentRFT")

    script_next()
    service.after("CreateJob", script_next)


def example_connections(service: LocalService, sandbox_url: str, model_url: str) -> dict[str, dict[str, Any]]:
    return {
        "aws_default": {"conn_type": "aws", "extra": {"region_name": service.region}},
        "agentrft_sandbox": {"conn_type": "http", "host": sandbox_url},
        "agentrft_model_endpoint": {"conn_type": "http", "host": f"{model_url}/v1"},
    }
