"""Where the panel's routes are."""

from urllib.parse import quote, urlencode

from airflow_agentrft.jobs.task_instance import TaskInstanceId

#: No leading slash: Airflow's UI resolves it against its own base, so it holds behind a path prefix too.
PREFIX = "agentrft"


def task_path(route: str, task: TaskInstanceId) -> str:
    query = urlencode({name: value for name, value in task.to_json().items() if name != "dag_id"})
    return f"{PREFIX}/dags/{quote(task.dag_id, safe='')}/{route}?{query}"
