"""Where the example DAGs are, and what they expect to find in the account and in Airflow."""

from pathlib import Path
from typing import Any

from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.local.demo.tickets import add_tickets, teachers_answer
from airflow_agentrft.local.demo.weekly import FIRST_DAYS, STEPS, WeeklyModels, add_day_of_chats
from airflow_agentrft.local.sandbox import Boxes
from airflow_agentrft.local.service import Call, LocalService, Outcome
from airflow_agentrft.local.service.samples import sample_data

POOLS = [{"name": "agentrft_jobs", "slots": 2, "include_deferred": True}]
_CUSTOMERS = ("acme", "globex")
_CUSTOMER_DAYS = 3
#: The tenth that RLVR and RLAIF validate on then fills a batch of 128.
_RL_ROWS = 1300
#: By the start of the job's name.
_OUTCOMES = {
    # Four simulated steps fix three of the 16 tasks that the demo plays, too few for a gate to tell from luck.
    "own-agent-rft": Outcome(quality=0.9),
    # Trials are compared every 15 s, and the last 20 of their 50 steps must outlast that.
    "learning-rate-sweep-trial-sft": Outcome(step_seconds=1.25),
    "many-customers-retrain-sft": Outcome(quality=0.9, steps=STEPS),
    "smaller-model-answers": Outcome(answers=teachers_answer),
    "smaller-model-teacher": Outcome(answers=teachers_answer),
    "smaller-model-sft": Outcome(answers=teachers_answer, steps=STEPS),
}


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
    service.put(f"{root}/data/test.jsonl", service.read(service.datasets["Evaluation"]))
    service.put(f"{root}/data/judge_metrics.json", (examples_folder() / "judge_metrics.json").read_bytes())
    for name, split in (("agent", "train"), ("agent-eval", "val")):
        rows = [{"prompt": Task("boxes", task_id).to_prompt()} for task_id in Boxes.task_ids(split)]
        service.put(f"{root}/data/{name}.jsonl", rows)
    for day in range(FIRST_DAYS):
        add_day_of_chats(service, day)
    for day in range(_CUSTOMER_DAYS):
        for customer in _CUSTOMERS:
            add_day_of_chats(service, day, f"customers/{customer}")
    add_tickets(service)
    for name in (*_CUSTOMERS, "small"):
        service.create_group(f"{service.group}-{name}")
    return {
        "agentrft_role_arn": service.role_arn,
        "agentrft_lambda_role_arn": service.role_arn,
        "agentrft_s3_root": root,
        "agentrft_model": service.model,
        "agentrft_small_model": "meta-textgeneration-llama-3-2-1b-instruct",
        "agentrft_model_package_group": service.group,
        "agentrft_checkpoint_package_group": service.checkpoint_group,
        "agentrft_mlflow_arn": service.mlflow_app_arn,
        "agentrft_agent_env": service.agent_arn,
        "agentrft_order_agent": order_agent_arn(service),
        "agentrft_stop_orphans": "false",
        "agentrft_reward_model_id": "openai.gpt-oss-120b-1:0",
        "agentrft_verl_image": f"{service.account_id}.dkr.ecr.{service.region}.amazonaws.com/verl:0.9.1",
    }


def enlarge_rl_data(service: LocalService) -> None:
    """With fewer rows the trainers warn. A rehearsal keeps the small files, since it really computes each step."""
    for technique in ("RLVR", "RLAIF"):
        service.put(f"s3://{service.bucket}/data/{technique.lower()}.jsonl", sample_data(technique, _RL_ROWS))


def script_jobs(service: LocalService) -> None:
    """Gives the examples' simulated jobs what each needs in order to show its point."""

    def script(call: Call) -> None:
        for start, outcome in _OUTCOMES.items():
            if call.job_name.startswith(start):
                service.script(outcome, name=call.job_name)

    service.before("Create*Job", script)
    WeeklyModels(service)


def example_connections(service: LocalService, sandbox_url: str, model_url: str) -> dict[str, dict[str, Any]]:
    return {
        "aws_default": {"conn_type": "aws", "extra": {"region_name": service.region}},
        "agentrft_sandbox": {"conn_type": "http", "host": sandbox_url},
        "agentrft_model_endpoint": {"conn_type": "http", "host": f"{model_url}/v1"},
    }
