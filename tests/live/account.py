"""Makes jobs and groups in an account with the provider's own requests, and removes them again."""

import json
import secrets
import time
from functools import cached_property, partial

from airflow_agentrft.aws.errors import is_absent
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.evaluation import agent_evaluation_step_args, model_evaluation_step_args
from airflow_agentrft.jobs.requests.step_args import new_job_name
from airflow_agentrft.jobs.requests.training import training_step_args
from airflow_agentrft.runtime.needs import account as needs
from airflow_agentrft.runtime.needs.findings import verdict_of

#: The settings that a stack's outputs give.
_OUTPUTS = {
    "Role": "role_arn",
    "LambdaRole": "lambda_role",
    "S3OutputPath": "s3_root",
    "ModelPackageGroup": "group",
    "MlflowResourceArn": "mlflow_arn",
    "KmsKeyId": "kms_key_id",
}
#: Smallest first. None has a licence to accept. Guess: the id of the first, which is passed over if the hub lacks it.
_SMALL_MODELS = ("huggingface-reasoning-qwen3-06b", "huggingface-llm-qwen2-5-7b-instruct")
HOUR = 3600
AGENT_STEPS = 5
BATCH = 16
#: A job holds back a tenth of its rows for validation, and that part must fill a batch too.
ROWS = 12 * BATCH
_SUMS = [(f"What is {n} + {n + 3}?", str(2 * n + 3)) for n in range(ROWS)]
_ROWS = {
    "sft": [{"prompt": question, "completion": answer} for question, answer in _SUMS],
    "dpo": [{"prompt": question, "chosen": answer, "rejected": "No."} for question, answer in _SUMS],
    "unfit": [{"text": question} for question, _ in _SUMS],
    "evaluation": [{"query": question, "response": answer} for question, answer in _SUMS[:8]],
}


def settings_of_stack(aws, stack):
    [described] = aws.client("cloudformation").describe_stacks(StackName=stack)["Stacks"]
    outputs = {each["OutputKey"]: each["OutputValue"] for each in described.get("Outputs", ())}
    return {name: outputs[key] for key, name in _OUTPUTS.items() if key in outputs}


class Account:
    """`settings` holds the stack's, and the AGENTRFT_ variables by the rest of their names in lower case."""

    def __init__(self, aws, settings):
        self.aws, self.settings = aws, settings
        self.sagemaker = aws.client("sagemaker")
        self.api = JobClient(lambda service: self.sagemaker)
        self.name = f"agentrft-check-{secrets.token_hex(4)}"
        self.folder = f"{settings['s3_root'].rstrip('/')}/{self.name}"
        self.bucket, _, self.prefix = f"{self.folder}/".removeprefix("s3://").partition("/")
        # The capital is on purpose: a package's ARN has its group's name in lower case.
        # The stack's role may write only to groups whose names start with that of the stack's group.
        stem = f"{settings['group']}-{self.name[-8:]}" if "group" in settings else self.name
        self.groups = [f"{stem}-Mod", f"{stem}-chk", f"{stem}-loop"]
        self.model = settings.get("model", "huggingface-llm-qwen2-5-7b-instruct")
        self.agent_model = settings.get("agent_model", "openai-reasoning-gpt-oss-20b")
        #: The kind of each job, by name.
        self.jobs = {}

    @cached_property
    def small_model(self):
        def is_offered(model):
            return verdict_of(partial(needs.model, self.aws, {"model": model}, "SFT"))[0] == "ok"

        return self.settings.get("model") or next(filter(is_offered, _SMALL_MODELS), self.model)

    def plan(self):
        agent_jobs = [
            f"2 AgentRFT jobs on {self.agent_model}: {AGENT_STEPS} steps of 64 rollouts between them",
            f"1 agent evaluation of all of {self.settings.get('agent_dataset')}",
        ]
        loop = f"6 jobs on {self.small_model}, a reward function and an endpoint, in two turns of the README's loop"
        return [
            f"3 training jobs on {self.model} and {ROWS} rows: one completes, one fails, one is stopped at once",
            "1 evaluation job on 8 rows",
            *([loop] if "lambda_role" in self.settings else []),
            *(agent_jobs if "agent_env" in self.settings else []),
            f"the model package groups {', '.join(self.groups)}, and packages in them",
            f"files under {self.folder}/",
        ]

    def set_up(self):
        for group in self.groups:
            self.sagemaker.create_model_package_group(ModelPackageGroupName=group)
        for name, rows in _ROWS.items():
            self.put(f"{name}.jsonl", rows)

    def put(self, name, rows):
        body = "".join(json.dumps(row) + "\n" for row in rows).encode()
        self.aws.client("s3").put_object(Bucket=self.bucket, Key=self.prefix + name, Body=body)

    def training(self, technique, data, **changes):
        given = {"model": self.model, "training_dataset": f"{self.folder}/{data}.jsonl", "max_runtime": HOUR}
        given["hyperparameters"] = {"max_epochs": 1, "global_batch_size": BATCH}
        return training_step_args(self.aws, self._arguments(given | changes), technique)

    def evaluation(self, model):
        given = {"model": model, "dataset": f"{self.folder}/evaluation.jsonl", "evaluator": "prime_math"}
        given |= {"hyperparameters": {"max_new_tokens": 128}, "max_runtime": HOUR}
        return model_evaluation_step_args(self.aws, self._arguments(given))

    @cached_property
    def agent_training(self):
        given = {"model": self.agent_model, "training_dataset": self.settings["agent_dataset"]}
        sizes = {"global_batch_size": 32, "group_size": 2, "max_steps": AGENT_STEPS, "max_epochs": AGENT_STEPS}
        given |= {"checkpoint_package_group": self.groups[1], "hyperparameters": sizes}
        return training_step_args(self.aws, self._arguments(given), "AgentRFT")

    def agent_evaluation(self):
        given = {"model": self.agent_model, "dataset": self.settings["agent_dataset"], "max_runtime": HOUR}
        return agent_evaluation_step_args(
            self.aws, self._arguments(given | {"hyperparameters": {"eval_group_size": 1}})
        )

    def start(self, purpose, step_args, checkpoint=None):
        """The job's name, and the request that made it. Jobs take turns, since the quota is often 1."""
        self.stop_all()
        name = new_job_name(f"{self.name}-{purpose}")
        self.jobs[name] = step_args.kind  # Noted first, in case the reply is lost.
        request = step_args.wire_request(name, {"airflow:dag-id": self.name}, checkpoint)
        print(f"\nCreated {self.api.create(step_args.kind, request)}")
        return name, request

    def describe(self, name):
        return retry_transient(partial(self.api.find, name, self.jobs[name]), 300)

    def wait(self, name, until=lambda job: False):
        """The first snapshot that is finished, or that `until` accepts."""
        return eventually(lambda: (job := self.describe(name)) and (job.finished or until(job)) and job, 2 * HOUR)

    def stop_all(self):
        running = [name for name in self.jobs if (job := self.describe(name)) and not job.finished]
        for name in running:
            self.api.stop(name, self.jobs[name])
        for name in running:
            self.wait(name)

    def clean_up(self):
        """Returns what went wrong."""
        steps = [self.stop_all, *(partial(self.api.delete, *job) for job in self.jobs.items())]
        return try_each([*steps, *(partial(self._delete_group, group) for group in self.groups), self._delete_files])

    def _arguments(self, given):
        shared = {
            "role": self.settings["role_arn"],
            "s3_output_path": f"{self.folder}/output",
            "model_package_group": self.groups[0],
            "mlflow_resource_arn": self.settings.get("mlflow_arn"),
            "kms_key_id": self.settings.get("kms_key_id"),
            "agent_env": self.settings.get("agent_env"),
        }
        return Arguments(shared | given, self.aws.region)

    def _delete_group(self, group):
        pages = self.sagemaker.get_paginator("list_model_packages").paginate(ModelPackageGroupName=group)
        for arn in list(pages.search("ModelPackageSummaryList[].ModelPackageArn")):
            self.sagemaker.delete_model_package(ModelPackageName=arn)
        self.sagemaker.delete_model_package_group(ModelPackageGroupName=group)

    def _delete_files(self):
        s3 = self.aws.client("s3")
        # The stack's bucket is versioned, where a plain deletion would keep the file.
        pages = s3.get_paginator("list_object_versions").paginate(Bucket=self.bucket, Prefix=self.prefix)
        for item in [item for page in pages for item in (*page.get("Versions", ()), *page.get("DeleteMarkers", ()))]:
            s3.delete_object(Bucket=self.bucket, Key=item["Key"], VersionId=item["VersionId"])


def try_each(steps):
    """Each step is tried whatever became of the others. Returns what went wrong."""
    failures = []
    for step in steps:
        try:
            retry_transient(step, 120)
        except Exception as error:
            failures += [] if is_absent(error) else [repr(error)]
    return failures


def eventually(look, seconds):
    deadline, pause = time.monotonic() + seconds, 0.1
    while not (found := look()):
        assert time.monotonic() < deadline, f"It did not happen within {seconds} seconds."
        time.sleep(pause := min(10, pause * 1.5))
    return found
