"""The DAG file of a chaos run: one DAG for each entry of the dags.json beside it."""

import json
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, get_parsing_context

from airflow_agentrft import (
    AgentRFTOperator,
    DeployEndpointOperator,
    JobSensor,
    MaxSteps,
    SFTOperator,
    StopOrphanedJobsOperator,
)
from airflow_agentrft.jobs.submission.record import STATE_KEY


class ForgetsItsJob(SFTOperator):
    def execute(self, context):
        context["task_state_store"].delete(STATE_KEY)
        return super().execute(context)


class IgnoresKills(SFTOperator):
    def on_kill(self):
        pass


class StopsWhatItWatches(JobSensor):
    def execute_complete(self, context, event):
        self.hook.stop(self.job)
        return super().execute_complete(context, event)


OPERATORS = (SFTOperator, AgentRFTOperator, JobSensor, StopOrphanedJobsOperator, DeployEndpointOperator)
OPERATORS += (ForgetsItsJob, IgnoresKills, StopsWhatItWatches)
wanted = get_parsing_context().dag_id

for dag_id, tasks in json.loads(Path(__file__).with_name("dags.json").read_text()).items():
    if wanted not in (None, dag_id):
        continue
    with DAG(dag_id, max_active_tasks=32, default_args={"retry_delay": timedelta(seconds=1)}) as dag:
        for arguments in tasks:
            operator = {each.__name__: each for each in OPERATORS}[arguments.pop("operator")]
            for name in {"execution_timeout", "retry_delay"} & arguments.keys():
                arguments[name] = timedelta(seconds=arguments[name])
            if "stop_when" in arguments:
                arguments["stop_when"] = MaxSteps(arguments["stop_when"])
            if expand := arguments.pop("expand", None):
                operator.partial(**arguments).expand(**expand)
            elif after := arguments.pop("after", None):
                dag.get_task(after) >> operator(**arguments)
            else:
                operator(**arguments)
