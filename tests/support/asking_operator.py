"""An operator whose trigger reports what it can learn about its task from Airflow."""

import asyncio

from airflow.sdk import BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import task_sdk


class Answers(BaseTrigger):
    def __init__(self, ids):
        super().__init__()
        self.ids = ids

    def serialize(self):
        return f"{__name__}.Answers", {"ids": self.ids}

    async def run(self):
        yield TriggerEvent(await asyncio.to_thread(self.look))

    def look(self):
        me = TaskInstanceId.from_json(self.ids)
        task_sdk.push_xcom(me, "from_trigger", me.label)
        states = task_sdk.latest_states(me.dag_id, me.run_id, [me.task_id])
        return {"state": states[me.task_id, me.map_index], "note": task_sdk.pull_xcom(me, "note")}


class AsksItsTrigger(BaseOperator):
    def execute(self, context):
        me = task_sdk.identify(context["ti"])
        task_sdk.push_xcom(me, "note", me.label)
        task_sdk.push_xcom(me, "task", me.to_json())
        context["task_state_store"].set("label", me.label)
        self.defer(trigger=Answers(me.to_json()), method_name="answered")

    def answered(self, context, event):
        return event
