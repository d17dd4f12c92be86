"""The README's own DAG file, with the stack's names and a small model, and the data of two weeks."""

import re
from pathlib import Path

from airflow_agentrft.evaluators import hub
from airflow_agentrft.evaluators.functions import NAME_PREFIX

README = Path(__file__).parents[2] / "README.md"
#: The cap of each of the two retraining runs, in US dollars.
RUN_CAP = 15
#: Each week teaches a fact that no earlier model can know, so each new model should pass the gate.
_WEEKS = {1: ("Who carries order {}?", "Zebra Freight"), 2: ("Who insures order {}?", "Otter Mutual")}
_CHATS_A_WEEK = 400


class Loop:
    def __init__(self, account, folder):
        self.account, self.file = account, folder / "support.py"
        self.name, self.group = f"{account.name}-loop", account.groups[2]
        self.file.write_text(self._source())

    def _source(self):
        account, settings = self.account, self.account.settings
        more = {
            "mlflow_resource_arn": settings.get("mlflow_arn"),
            "kms_key_id": settings.get("kms_key_id"),
            "instance_type": settings.get("instance_type"),
            "poll_interval": float(settings.get("poll_seconds", 15)),
            "base_job_name": self.name,
        }
        changes = {
            "openai-reasoning-gpt-oss-20b": account.small_model,
            "arn:aws:iam::123456789012:role/agentrft-job": settings["role_arn"],
            "arn:aws:iam::123456789012:role/agentrft-reward": settings["lambda_role"],
            "s3://acme/": f"{account.folder}/loop/",
            '"model_package_group": "support"': f'"model_package_group": "{self.group}"',
            '"max_run_cost": 200': f'"max_run_cost": {RUN_CAP}',
            '"retries": 2': f"**{more}",
            'name="resolved"': f'name="{self.name}"',
            'endpoint_name="support"': f'endpoint_name="{self.name}"',
            'task_id="sft"': 'task_id="sft", hyperparameters={"max_epochs": 3, "global_batch_size": 16}',
        }
        source = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
        assert [old for old in changes if old not in source] == [], "The README's DAG has changed."
        return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], source)

    def add_week(self, week):
        question, answer = _WEEKS[week]
        orders = range(week * _CHATS_A_WEEK, (week + 1) * _CHATS_A_WEEK)
        chats = [
            {"prompt": question.format(n), "completion": answer, "session_id": n, "language": "en"} for n in orders
        ]
        self.account.put(f"loop/chats/week-{week}.jsonl", chats)

    def adopt_jobs(self):
        """Lets the account stop and delete the jobs that the tasks made."""
        pages = self.account.sagemaker.get_paginator("list_training_jobs").paginate(NameContains=self.name)
        self.account.jobs |= dict.fromkeys(pages.search("TrainingJobSummaries[].TrainingJobName"), "TrainingJob")

    def delete_scorer(self):
        sagemaker, functions = self.account.sagemaker, self.account.aws.client("lambda")
        for name in list(functions.get_paginator("list_functions").paginate().search("Functions[].FunctionName")):
            if name.startswith(NAME_PREFIX + self.account.name):  # The rest of the name is cut short.
                functions.delete_function(FunctionName=name)
        content = hub._content(self.account.aws, self.name)
        for version in sagemaker.list_hub_content_versions(**content)["HubContentSummaries"]:
            sagemaker.delete_hub_content(**content, HubContentVersion=version["HubContentVersion"])
