"""The DAG file of a chaos run: one DAG for each entry of the dags.json beside it.

Release 0.2 parses it too, so it imports only public names.
"""

import json
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, get_parsing_context, task_group

from airflow_agentrft import (
    AgentRFTOperator,
    DeployEndpointOperator,
    JobSensor,
    MaxSteps,
    SFTOperator,
    StopOrphanedJobsOperator,
)


class ForgetsItsJob(SFTOperator):
    def execute(self, context):
        context["task_state_store"].set("agentrft_job", {})  # A deleted record would be restored from its copy.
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


@task_group(prefix_group_id=False)
def rounds(operator, arguments):
    operator(**arguments)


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
            elif iterations := arguments.pop("iterations", None):
                rounds.partial(operator=operator, arguments=arguments).loop(max_iterations=iterations)
            elif after := arguments.pop("after", None):
                dag.get_task(after) >> operator(**arguments)
            else:
                operator(**arguments)
