"""Runs triggers on one event loop, as a triggerer does, and answers each line on stdin with what they have cost."""

import asyncio
import gc
import json
import os
import sys
import threading
import time

import psutil
from airflow.providers.amazon.aws.triggers.sagemaker import SageMakerTrigger
from airflow.sdk.execution_time.xcom import XCom

from airflow_agentrft import CustomizationHook
from airflow_agentrft.runtime.xcom_values import Heartbeat
from airflow_agentrft.triggers.job import JobTrigger

TICK = 0.01
#: A triggerer claims this many triggers a second. Above 1,000 jobs they come faster here, to keep the run short.
BATCH = 50

report = {"stall": 0.0, "stall_less_pauses": 0.0, "loop_cpu": 0.0, "xcom_writes": 0, "events": {}}
with_heartbeat = set()


def ours(job, aws):
    task = {"dag_id": "bench", "run_id": "run", "task_id": job["name"], "map_index": -1}
    return JobTrigger(aws=dict(aws), job=job, poll_interval=5, outage_limit=3600, task=task, owns_job=True, carry={})


def peer(job, aws):
    return SageMakerTrigger(job_name=job["name"], job_type="training")


def count_write(key, _value, *, task_id, **_):
    report["xcom_writes"] += 1
    if key == Heartbeat.key:
        with_heartbeat.add(task_id)


async def wait(trigger, name):
    async for _ in trigger.run():
        report["events"][name] = time.time()


class Pauses:
    """Adds up the garbage collector's time. A collection on any thread holds the GIL, and so stalls the loop."""

    seconds = loop_cpu = 0.0

    def __call__(self, phase, _):
        if phase == "start":
            self._began, self._began_cpu = time.perf_counter(), time.thread_time()
            return
        self.seconds += time.perf_counter() - self._began
        if threading.current_thread() is threading.main_thread():
            self.loop_cpu += time.thread_time() - self._began_cpu


async def watch_for_stalls():
    gc.callbacks.append(pauses := Pauses())
    while True:
        due, paused, cpu = time.perf_counter() + TICK, pauses.seconds, time.thread_time() - pauses.loop_cpu
        await asyncio.sleep(TICK)
        late = time.perf_counter() - due
        seen = {
            "stall": late,
            "stall_less_pauses": late - (pauses.seconds - paused),
            "loop_cpu": time.thread_time() - pauses.loop_cpu - cpu,
        }
        report.update({name: max(report[name], seconds) for name, seconds in seen.items()})


async def main(make_trigger, replies):
    order, process = json.loads(sys.stdin.readline()), psutil.Process()
    aws = CustomizationHook().settings()
    # Under other settings, so that the imports are paid for and the measured poller's client is not.
    await wait(make_trigger(order["warm_up"], aws | {"verify": False}), "warm-up")
    baseline, jobs = process.memory_info().rss, order["jobs"]
    tasks = [asyncio.create_task(watch_for_stalls())]
    for start in range(0, len(jobs), BATCH):
        tasks += [asyncio.create_task(wait(make_trigger(job, aws), job["name"])) for job in jobs[start : start + BATCH]]
        await asyncio.sleep(min(1, 1000 / len(jobs)))
    while True:
        used = {"added_bytes": process.memory_info().rss - baseline, "cpu_seconds": time.process_time()}
        print(json.dumps(report | used | {"jobs_with_heartbeat": len(with_heartbeat)}), file=replies, flush=True)
        if not await asyncio.to_thread(sys.stdin.readline):
            return


if __name__ == "__main__":
    XCom.set = count_write  # There is no Airflow API server to write to.
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)
        asyncio.run(main({"ours": ours, "peer": peer}[sys.argv[1]], pipe))
