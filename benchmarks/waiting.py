"""What waiting costs: our trigger beside the Amazon provider's `SageMakerTrigger`, each at its defaults.

This process holds the local service, with 10,000 old jobs in the account. Each measurement starts a fresh stand-in
triggerer (`waiting_triggerer.py`). Calls are counted at the service for one minute, once every job has been seen
and has had its first heartbeat. A job has always taken a step since its last Describe, and up to 21 jobs end
during that minute.

A stall is how late a 10 ms timer fires, from the first trigger on. The table gives the worst one, the worst once the
garbage collector's pauses are taken out, and the most CPU time that the loop's thread spent between two ticks
outside the collector. Only the last of these is steady on a busy machine.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from airflow_agentrft import Job
from airflow_agentrft.local.service import LocalService

HISTORY, WINDOW, ENDS = 10_000, 60.0, 21
PLAN = [(1, "ours"), (1, "peer"), (100, "ours"), (100, "peer"), (1000, "ours"), (1000, "peer"), (10_000, "ours")]
LABELS = {"ours": "Ours", "peer": "Amazon's"}
# Without cached bytecode, only our import would be charged for compiling.
DROPPED = ("AWS_", "AIRFLOW", "PYTHONDONTWRITEBYTECODE")
IMPORTS = {
    "ours": "from airflow_agentrft import AgentRFTOperator, JobSensor, NoImprovement, SFTOperator",
    "peer": "from airflow.providers.amazon.aws.operators.sagemaker import SageMakerTrainingOperator",
}


@dataclass
class Cost:
    calls: float
    mebibytes: float
    stall: float
    stall_less_pauses: float
    loop_cpu: float
    cpu_seconds: float
    delay: float | None
    xcom_writes: int


def outline(job):
    """As the worker saw it when it deferred."""
    created = datetime.fromtimestamp(job.created, UTC)
    return Job(job.name, "TrainingJob", job.arn, "InProgress", "Training", created_at=created).outline()


def measure(count, trigger, environment):
    with LocalService() as service:
        service.add_jobs(HISTORY, prefix="old", finished=True, age=7 * 86400)
        [warm_up] = service.add_jobs(1, prefix="warm", finished=True, age=86400)
        jobs = service.add_jobs(count, age=3600)
        service.before("DescribeTrainingJob", lambda call: (job := service.job(call.job_name)).running and job.step())
        command = [sys.executable, "-m", "benchmarks.waiting_triggerer", trigger]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment | service.env, **pipes) as child:

            def ask(message):
                print(json.dumps(message), file=child.stdin, flush=True)
                return json.loads(child.stdout.readline())

            ask({"warm_up": outline(warm_up), "jobs": [outline(job) for job in jobs]})
            wait_until_steady(service, jobs, trigger)
            while trigger == "ours" and ask({})["jobs_with_heartbeat"] < count:
                time.sleep(1)
            service.calls.clear()
            before = ask({})
            ended_at = end_some(jobs)
            calls, after = len(service.calls_to("*")), ask({})
            while not ended_at.keys() <= (events := ask({})["events"]).keys():
                time.sleep(1)
            child.kill()
    delays = [events[name] - moment for name, moment in ended_at.items()]
    return Cost(
        calls * 60 / WINDOW,
        after["added_bytes"] / 2**20,
        after["stall"],
        after["stall_less_pauses"],
        after["loop_cpu"],
        after["cpu_seconds"] - before["cpu_seconds"],
        statistics.median(delays) if delays else None,
        after["xcom_writes"] - before["xcom_writes"],
    )


def wait_until_steady(service, jobs, trigger):
    if trigger == "peer":
        while not {job.name for job in jobs} <= {call.job_name for call in service.calls_to("Describe*")}:
            time.sleep(1)
        return
    # Ours finds new jobs by listing the span in which they were created.
    while True:
        service.calls.clear()
        time.sleep(6)
        if not any("CreationTimeAfter" in call.params for call in service.calls_to("List*")):
            return


def end_some(jobs):
    began, ended_at = time.time(), {}
    # At random: in the order of their start, the ends would keep step with the peer's polls.
    chosen = random.Random(0).sample(jobs, ENDS) if len(jobs) > ENDS else []
    for number, job in enumerate(chosen):
        time.sleep(max(0, began + WINDOW * (number + 0.5) / ENDS - time.time()))
        job.complete()
        ended_at[job.name] = time.time()
    time.sleep(max(0, began + WINDOW - time.time()))
    return ended_at


def import_seconds(statement, environment):
    program = (
        "from airflow.sdk import DAG, BaseOperator; import time; began = time.process_time(); "
        f"{statement}; print(time.process_time() - began)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) for _ in range(5)]
    return statistics.median(float(output.split()[-1]) for output in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[count for count, _ in PLAN])
    parser.add_argument("--only", choices=IMPORTS)
    options, costs = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as home:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(DROPPED)}
        environment |= {
            "AIRFLOW_HOME": home,
            "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR",
            "AIRFLOW_CONN_AWS_DEFAULT": "aws://testing:testing@",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        print(
            "| Jobs | Trigger | Calls a minute | Memory | Worst stall | Less collections | Loop's CPU "
            "| CPU a minute | End to event | XCom writes |"
        )
        print("|--:|---|" + "--:|" * 8)
        for count, trigger in PLAN:
            if count in options.jobs and options.only in (None, trigger):
                cost = costs[count, trigger] = measure(count, trigger, environment)
                print(
                    f"| {count:,} | {LABELS[trigger]} | {cost.calls:,.0f} | {cost.mebibytes:,.1f} MiB "
                    f"| {cost.stall * 1000:,.0f} ms | {cost.stall_less_pauses * 1000:,.0f} ms "
                    f"| {cost.loop_cpu * 1000:,.0f} ms | {cost.cpu_seconds:.1f} s "
                    f"| {f'{cost.delay:.1f} s' if count == 1000 else ''} | {cost.xcom_writes} |",
                    flush=True,
                )
        print()
        if (ours := costs.get((1000, "ours"))) and (peer := costs.get((1000, "peer"))):
            for name in ("calls", "mebibytes", "stall", "stall_less_pauses", "delay"):
                print(f"At 1,000 jobs, peer / ours for {name}: {getattr(peer, name) / getattr(ours, name):.1f}")
        for name, statement in IMPORTS.items():
            print(f"Import over airflow.sdk, {name}: {import_seconds(statement, environment) * 1000:.0f} ms of CPU")


if __name__ == "__main__":
    main()
