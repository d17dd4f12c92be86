"""Deploying tasks that a test steps by hand, which costs a fraction of `dag.test()`.

The operator, boto3 and the local service are real. `test_in_airflow.py` and `make chaos` add the trigger and Airflow.
"""

import itertools
import json
from types import SimpleNamespace

from airflow.sdk import DAG
from airflow.sdk.exceptions import TaskDeferred

from airflow_agentrft import DeleteEndpointOperator, DeployBedrockOperator, DeployEndpointOperator
from airflow_agentrft.jobs.submission.events import WaitEvent, WaitOutcome
from airflow_agentrft.local.service.serving.models import Models
from airflow_agentrft.serving.status import STATUS_KEY

NOVA = "nova-textgeneration-lite-v2"
QWEN = "huggingface-reasoning-qwen3-8b"
CHANGES = ("Create", "Update", "Delete", "AddTags", "Tag", "Untag")


def as_stored(value):
    return json.loads(json.dumps(value))


class Store(dict):
    def set(self, key, value):
        self[key] = as_stored(value)


class Task:
    def __init__(self, hook, run_id, operator, arguments):
        self.hook, self.run_id, self.operator, self.arguments = hook, run_id, operator, arguments
        self.store, self.xcom, self.max_tries = Store(), Store(), 2
        self.trigger = self.output = None
        self.try_number = self.run_clears = 0

    @property
    def status(self):
        return self.xcom[STATUS_KEY]

    def step(self, outcome=WaitOutcome.ENDED, no_triggerer=False):
        """Start a try, or resume it, and run it until it defers or ends."""
        with DAG("serve"):
            operator = self.operator(task_id="task", **{"retries": 2} | self.arguments)
        self.try_number += not self.trigger
        operator.hook, self.instance = self.hook, operator
        ti = SimpleNamespace(
            dag_id="serve",
            run_id=self.run_id,
            task_id="task",
            map_index=-1,
            max_tries=self.max_tries,
            try_number=self.try_number,
            xcom_push=self.xcom.set,
        )
        context = {
            "ti": ti,
            "task": operator,
            "dag_run": SimpleNamespace(clear_number=self.run_clears),
            "task_state_store": self.store,
        }
        trigger, self.trigger = self.trigger, None
        try:
            if no_triggerer:
                self.output = operator.resume_execution("__fail__", {"error": "Trigger timeout"}, context)
            elif trigger:
                self.output = operator.execute_complete(
                    context, WaitEvent(outcome).to_json() | {"carry": trigger["carry"]}
                )
            else:
                self.output = operator.execute(context)
        except TaskDeferred as deferral:
            self.trigger = as_stored(deferral.trigger.serialize()[1])
        return self

    def run(self):
        for _ in range(30):
            if not self.step().trigger:
                return self.output
        raise AssertionError(f"It still waits: {self.status['note']}")

    def until(self, note):
        """Steps it to the wait whose note starts like this."""
        while not (self.step().trigger and self.status["note"].startswith(note)):
            assert self.trigger, "It ended first."
        return self

    def clear(self):
        self.trigger, self.max_tries = None, self.max_tries + 3
        return self


class Tasks:
    def __init__(self, service, hook):
        self.service, self.hook, self.runs = service, hook, itertools.count(1)

    def task(self, operator, **arguments):
        return Task(self.hook, f"run{next(self.runs)}", operator, arguments)

    def endpoint(self, model, **arguments):
        usual = {"endpoint_name": "support", "role": self.service.role_arn, "smoke_test": ["Hello?"]}
        return self.task(DeployEndpointOperator, model=model, **usual | arguments)

    def bedrock(self, model, **arguments):
        usual = {"name": "support", "role": self.service.role_arn, "smoke_test": ["Hello?"]}
        return self.task(DeployBedrockOperator, model=model, **usual | arguments)

    def delete(self, name="support", **arguments):
        return self.task(DeleteEndpointOperator, endpoint_name=name, **arguments)

    def serving(self, **package):
        """Deploys a new package to the endpoint, forgets the calls, and returns the package."""
        arn = self.service.add_package(**package)
        self.endpoint(arn).run()
        self.service.calls.clear()
        return arn


def silent(row):
    return ""


def changes(service):
    """To deployments. What a task notes on the package is none."""
    operations = [call.operation for call in service.calls if call.operation != "UpdateModelPackage"]
    return [operation for operation in operations if operation.startswith(CHANGES)]


def public_changes(service):
    """Those to an endpoint or a component that callers name."""
    hosting = [call for call in service.calls if call.operation.endswith(("Endpoint", "Component"))]
    named = [(call, call.params.get("InferenceComponentName") or call.params["EndpointName"]) for call in hosting]
    return [call.operation for call, name in named if call.operation.startswith(CHANGES) and "-trial-" not in name]


def trials(service):
    endpoints = service.endpoints.by_name.values()
    return [name for each in endpoints for name in (each.name, *each.components) if "-trial-" in name]


def config_of(service, name="support"):
    return service.endpoints[name].config


def edit_config(service, name, variant=(), **settings):
    """As a person would: copy the live config, change it, and update the endpoint."""
    config = {
        key: value for key, value in config_of(service).items() if key not in {"EndpointConfigArn", "CreationTime"}
    }
    config |= {"EndpointConfigName": name, "ProductionVariants": [config["ProductionVariants"][0] | dict(variant)]}
    service.client().create_endpoint_config(**config | settings)
    service.client().update_endpoint(EndpointName="support", EndpointConfigName=name)


def leftovers(service):
    definitions = service.api(Models)
    return [*service.endpoints.by_name, *definitions.models, *definitions.configs]


def modelled(service):
    """The packages for which SageMaker holds a model."""
    return [model.package.arn for model in service.api(Models).models.values() if model.package]
