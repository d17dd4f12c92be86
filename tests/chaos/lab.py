"""Starts the services and the Airflows that the chosen scenarios need, and plays them side by side."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sqlalchemy import create_engine

from airflow_agentrft.local.airflow.processes import StackError
from airflow_agentrft.local.demo.examples import seed_examples
from airflow_agentrft.local.service import LocalService, Outcome
from tests.chaos.cluster import Cluster
from tests.chaos.stack_scenarios import CHAIN, QUOTA
from tests.chaos.trial import APIS, Trial

HERE = Path(__file__).parent
AT_ONCE = 12
#: `make chaos` builds it.
RELEASE_0_2 = HERE.parents[1] / "build/release-0.2/bin/python"


def stack_for(kind, trials, folder, service, small_account, variables):
    if kind == "upgrade" and not RELEASE_0_2.exists():
        raise StackError(f"Release 0.2 is not installed at {RELEASE_0_2}. Run the upgrade through `make chaos`.")
    dags, plugins = folder / "dags", folder / "plugins"
    for place in (dags, plugins):
        place.mkdir(parents=True)
    shutil.copy(HERE / "dag_factory.py", dags)
    if kind != "upgrade":  # It names modules that release 0.2 lacks.
        shutil.copy(HERE / "preload.py", plugins)
    tasks = {t.dag_id: t.scenario.tasks(t, **t.scenario.options) for t in trials if t.scenario.tasks}
    (dags / "dags.json").write_text(json.dumps(tasks))
    if kind == "celery":
        shutil.copy(HERE / f"{CHAIN}.py", dags)
    worker_only = {f"AIRFLOW_CONN_WORKER_ONLY_{api.upper()}": f"aws://worker_only_{api}:testing@" for api in APIS}
    return Cluster(
        dags,
        python=str(RELEASE_0_2) if kind == "upgrade" else sys.executable,
        triggerers=2 if kind in ("main", "failover") else 1,
        celery_workers=2 if kind == "celery" else 0,
        parallelism=AT_ONCE + 4 if kind == "main" else 4,
        env=service.env,
        component_env={"scheduler": worker_only},  # LocalExecutor's workers are the scheduler's children.
        variables=variables,
        connections={"small_account": {"conn_type": "aws", "extra": {"endpoint_url": small_account.url}}},
        settings={
            "core.plugins_folder": plugins,
            "core.dagbag_import_timeout": 300,
            "dag_processor.dag_file_processor_timeout": 300,
            "scheduler.task_instance_heartbeat_timeout": 90,  # How long a lost host goes unnoticed.
            "scheduler.scheduler_idle_sleep_time": 1,
        },
    )


def play(trial):
    began, verdict = time.monotonic(), "failed"
    try:
        trial.scenario.play(trial, **trial.scenario.options)
        verdict = "ok"
    except Exception as error:
        if trial.run:
            error.add_note(f"Jobs: {trial.jobs}")
            error.add_note(f"Tasks: {trial.tasks()}")
        raise
    finally:
        expected = " (as it should)" if trial.scenario.causes and verdict == "failed" else ""
        print(f"{trial.scenario.name}: {verdict}{expected} after {time.monotonic() - began:.0f} s", flush=True)


def keep_logs(stack, folder):
    for log in stack.processes.directory.rglob("*.log"):
        copy = folder / log.relative_to(stack.processes.directory)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(log, copy)


@contextmanager
def playing(scenarios, folder):
    """Yield each scenario's trial and the future of its end, by name."""
    with ExitStack() as undo:
        threads = undo.enter_context(ExitStack())  # Joined last, once the stacks' end has woken them.
        service = undo.enter_context(LocalService(phase_seconds=2))
        small = undo.enter_context(LocalService(quotas={"customization": QUOTA}, rate_limits=True))
        service.default_outcome = small.default_outcome = Outcome(hold=True)

        groups = {}
        for number, scenario in enumerate(scenarios):
            account = small if scenario.name == "quota" else service
            trial = Trial(scenario, f"chaos{number:03}x", account, scenario.name if scenario.tasks else CHAIN)
            groups.setdefault(scenario.stack, []).append(trial)

        results, variables = {}, seed_examples(service)
        for kind, trials in sorted(groups.items()):  # Celery first, so that a missing Redis is told at once.
            stack = undo.enter_context(stack_for(kind, trials, folder / kind, service, small, variables))
            undo.callback(keep_logs, stack, folder / kind)
            database = create_engine(stack.environment()["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"])
            undo.callback(database.dispose)
            pool = threads.enter_context(ThreadPoolExecutor(AT_ONCE if kind == "main" else 1))
            undo.callback(pool.shutdown, wait=False, cancel_futures=True)
            for trial in sorted(trials, key=lambda trial: not trial.scenario.causes):  # A control waits longest.
                trial.stack, trial.database = stack, database
                results[trial.scenario.name] = trial, pool.submit(play, trial)
        yield results
        claimed = {job for trial, _ in results.values() for job in trial.jobs}
        assert claimed == {*service.jobs, *small.jobs}, "Some jobs belong to no scenario."
