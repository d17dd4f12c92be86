"""Faults that strike a deployment. Each scenario has an endpoint of its own, and ends by looking at what it serves."""

import json
import threading
from contextlib import contextmanager

from botocore.exceptions import ClientError

from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.serving import names
from tests.chaos.trial import RETRIES, scenario


def deploy(trial, task_id="job", **package):
    service = trial.service
    group = service.create_group(f"{trial.job_prefix}-{task_id}")
    return {
        "operator": "DeployEndpointOperator",
        "task_id": task_id,
        "model": service.add_package(group, **package),
        "endpoint_name": trial.job_prefix,
        "role": service.role_arn,
        "smoke_test": ["Hello?"],
        "take_over": True,  # Each task has a group of its own.
        "poll_interval": 2,
        "retries": RETRIES,
    }


def deployments(**package):
    """The task `job`, which for an update follows the task `earlier`."""

    def tasks(trial, change):
        job = deploy(trial, **package)
        return [job] if change == "create" else [deploy(trial, "earlier"), job | {"after": "earlier"}]

    return tasks


BOTH = [{"change": "create"}, {"change": "update"}]


def package_of(trial, task_id):
    return trial.service.packages(f"{trial.job_prefix}-{task_id}")[0].arn


def served(trial):
    """None if there is no endpoint."""
    endpoint = trial.service.endpoints.by_name.get(trial.job_prefix)
    return endpoint and endpoint.serves


def subject(call):
    return call.params.get("InferenceComponentName") or call.params["EndpointName"]


def accepted(trial, operation):
    """On what callers name."""
    own = {trial.job_prefix, f"{trial.job_prefix}-model"}
    return sum(call.code == "OK" and subject(call) in own for call in trial.service.calls_to(operation))


def no_trial_is_left(trial):
    return names.trial(trial.job_prefix) not in trial.service.endpoints.by_name


def kill_worker_after(trial, operation, *, private):
    """Once, after the task `job` has made this call on its trial, or on what callers name."""
    name = names.trial(trial.job_prefix) if private else trial.job_prefix
    own = {name, names.component(name)}

    def strike(call):
        if not trial.faults and subject(call) in own and trial.task().state == "running":
            trial.kill_worker(supervisor=False)

    trial.service.after(operation, strike)


@contextmanager
def caller(trial):
    """Calls the endpoint five times a second. Gives the answers since the first one, with None for a failed call."""
    runtime, answers, done = trial.service.client("sagemaker-runtime"), [], threading.Event()
    request = {
        "EndpointName": trial.job_prefix,
        "InferenceComponentName": names.component(trial.job_prefix),
        "ContentType": "application/json",
        "Body": json.dumps({"messages": [{"role": "user", "content": "Hi"}]}),
    }

    def call():
        while not done.wait(0.2):
            try:
                answers.append(
                    json.load(runtime.invoke_endpoint(**request)["Body"])["choices"][0]["message"]["content"]
                )
            except ClientError:
                if answers:
                    answers.append(None)

    thread = threading.Thread(target=call)
    thread.start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


def only_from(trial, answers, *task_ids):
    return answers and set(answers) <= {f"A simulated answer from {package_of(trial, each)}." for each in task_ids}


def start_and_hold(trial, change):
    """Returns the change of the task `job` to the component, once a trigger waits for it."""
    before = [DeploymentOutcome()] if change == "update" else []
    trial.service.script_deployment(
        *before, DeploymentOutcome(hold=True), name=f"{trial.job_prefix}-model", kind="component"
    )
    trial.start()

    def held():
        status = "Updating" if before else "Creating"
        own = [each for each in list(trial.service.pending_changes) if each.name == f"{trial.job_prefix}-model"]
        task = trial.task()
        waits = task.state == "deferred" and f"(ID {task.trigger_id}) starting" in trial.log()
        return waits and [each for each in own if each.status == status]

    return trial.until(held, "the task to wait for its component")[0]


def serves_its_package(trial, change):
    assert trial.ended().state == "success"
    assert served(trial) == [trial.run.xcom("job")["model_package_arn"]] == [package_of(trial, "job")]
    operations = ("CreateEndpoint", "CreateInferenceComponent", "UpdateInferenceComponent")
    assert [accepted(trial, each) for each in operations] == [1, 1, change == "update"]
    assert no_trial_is_left(trial)


def as_before(trial, change):
    earlier = None if change == "create" else [package_of(trial, "earlier")]
    return served(trial) == earlier and no_trial_is_left(trial)


#: Each call that a deployment makes, in order, and whether it goes to the trial.
STEPS = {
    "trial": ("CreateEndpoint", True),
    "trial_model": ("CreateInferenceComponent", True),
    "smoke_test": ("InvokeEndpoint", True),
    "trial_model_deletion": ("DeleteInferenceComponent", True),
    "trial_deletion": ("DeleteEndpoint", True),
    "switch": ("UpdateInferenceComponent", False),
    "endpoint": ("CreateEndpoint", False),
    "model": ("CreateInferenceComponent", False),
}


def at_steps(package, *, first, later):
    """The arguments of a scenario that strikes at these steps of a first deployment, and of a later one."""
    variants = [{"change": "create", "step": each} for each in first]
    variants += [{"change": "update", "step": each} for each in later]
    return {"tasks": lambda trial, change, step: deployments(**package)(trial, change), "variants": variants}


def run_with_a_kill(trial, step):
    operation, private = STEPS[step]
    kill_worker_after(trial, operation, private=private)
    with caller(trial) as answers:
        trial.start()
        trial.ended()
        trial.lasts(1)
    assert trial.faults == 1
    return answers


@scenario("Worker killed as it deploys", **at_steps({}, first=["endpoint", "model"], later=list(STEPS)[:6]))
def deployer_killed(trial, change, step):
    answers = run_with_a_kill(trial, step)
    serves_its_package(trial, change)
    assert only_from(trial, answers, *(["job"] if change == "create" else ["earlier", "job"]))


@scenario(
    "Worker killed on the way back",
    **at_steps({"answers": lambda row: ""}, first=["trial_model_deletion"], later=list(STEPS)[2:5]),
)
def deployer_killed_going_back(trial, change, step):
    answers = run_with_a_kill(trial, step)
    assert (trial.ended().state, trial.run.xcom("job", key="agentrft_deployment")["state"]) == (
        "failed",
        "smoke_test_failed",
    )
    assert as_before(trial, change)
    assert answers == [] if change == "create" else only_from(trial, answers, "earlier")


@scenario("Deployment cleared", deployments(), variants=BOTH[1:])
def deployment_cleared(trial, change):
    held = start_and_hold(trial, change)
    trial.run.clear("job")
    trial.faults += 1
    trial.until(lambda: (task := trial.task()).try_number > 1 and task.state == "deferred", "the next try to wait")
    held.finish()
    serves_its_package(trial, change)


def reported_states(trial):
    """On Airflow 3.4 the trigger of a marked task reports in a Variable."""
    stored = trial.stack.admin.get_all("variables", "variables")
    statuses = [json.loads(each["value"]) for each in stored if each["key"].startswith("agentrft_marked_")]
    return [status["state"] for status in statuses if status["name"] == trial.job_prefix]


@scenario("Deployment marked failed", deployments(), variants=BOTH)
def deployment_marked(trial, change):
    held = start_and_hold(trial, change)
    trial.run.mark("failed", "job")
    trial.faults += 1
    trial.lasts(35)  # Airflow gives a trigger's on_kill 30 s.
    held.finish()
    trial.until(lambda: "failed" in reported_states(trial), "the way back to end")
    assert as_before(trial, change)


@scenario("Two deployments at once", lambda trial: [deploy(trial), deploy(trial, "rival")])
def deployments_race(trial):
    trial.start()
    states = {task_id: trial.ended(task_id).state for task_id in ("job", "rival")}
    winners = [task_id for task_id, state in states.items() if state == "success"]
    assert served(trial) in [[package_of(trial, task_id)] for task_id in winners]
    assert all("A later run" in trial.log(task_id) for task_id in states.keys() - winners)
    assert accepted(trial, "CreateEndpoint") == 1
    assert no_trial_is_left(trial)
