"""Every hour, look for SageMaker jobs that this Airflow started and that no task waits for any more.

The task's log names each one. Set the Variable `agentrft_stop_orphans` to `true` to have them stopped.
"""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_agentrft import StopOrphanedJobsOperator

with DAG("orphan_sweep", schedule="@hourly", max_active_runs=1, doc_md=__doc__, tags=["agentrft"]):
    StopOrphanedJobsOperator(
        task_id="sweep",
        stop="{{ var.value.get('agentrft_stop_orphans', false) }}",
        grace=timedelta(minutes=10),
        retries=2,
    )
