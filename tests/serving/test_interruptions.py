"""A crash after each change in turn, a mark, and a timeout."""

from contextlib import suppress
from datetime import timedelta

import pytest
from airflow.sdk.execution_time.xcom import XCom

from airflow_agentrft import errors
from airflow_agentrft.jobs.submission.events import WaitOutcome
from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.triggers.deployment import DeploymentTrigger
from tests.serving.tasks import CHANGES, NOVA, QWEN, changes, leftovers, silent, trials
from tests.support.stepped_airflow import in_a_triggerer


class Crash(BaseException):
    pass


@pytest.mark.usefixtures("in_us_east_1")
@pytest.mark.parametrize(
    ("kind", "shape"), [("endpoint", {"merged": False}), ("bedrock", {"model": QWEN}), ("bedrock", {"model": NOVA})]
)
def test_a_crash_after_every_change_makes_nothing_twice(service, tasks, hook, kind, shape):
    """Each try dies as soon as AWS has taken a change, before it can note that."""

    def crash(model, **_):
        if model.name.startswith(CHANGES):
            raise Crash

    def run(task):
        with pytest.raises(Crash):
            task.run()
        for _ in range(40):
            with suppress(Crash):
                return task.run()
        raise AssertionError("It never ends.")

    for name in ("sagemaker", "bedrock"):
        hook.client(name).meta.events.register("after-call", crash)
    good, better, bad = (service.add_package(**shape, answers=answers) for answers in (None, None, silent))

    run(getattr(tasks, kind)(good))
    result = run(getattr(tasks, kind)(better))
    with pytest.raises(errors.SmokeTestError):
        run(getattr(tasks, kind)(bad))

    assert better in hook.chat(result, "Hello?")
    creates = [str(call.params) for call in service.calls_to("Create*", service="*")]
    # Every trial endpoint has the same component, and the same config, which is pruned in between.
    creates = [each for each in creates if "-base-" not in each and "'ProductionVariants'" not in each]
    assert len(creates) == len(set(creates)) > 2
    assert len(service.imports.jobs) == 3 * (shape == {"model": QWEN})
    if kind == "endpoint":
        run(tasks.delete())
        assert leftovers(service) == []


@pytest.fixture
def cancel(monkeypatch, unpaced):
    """Cancels a task's trigger, as Airflow does once the task is in this state."""

    def run(task, state):
        monkeypatch.setattr("airflow_agentrft.runtime.task_states.read_state", lambda _: state)
        monkeypatch.setattr(XCom, "set", lambda key, value, **_: task.xcom.set(key, value))
        in_a_triggerer(DeploymentTrigger(**task.trigger).on_kill())

    return run


@pytest.mark.parametrize("first", [True, False], ids=["create", "update"])
def test_the_triggerer_goes_back_for_a_task_that_is_marked_failed(service, tasks, cancel, first):
    earlier = [] if first else [tasks.serving()]
    task = tasks.endpoint(service.add_package(), poll_interval=0.01).step()

    cancel(task, "failed")

    assert [each.serves for each in service.endpoints.by_name.values()] == ([] if first else [earlier])
    assert (task.status["state"], task.status["serving_package_arn"]) == ("failed", next(iter(earlier), None))
    assert bool(leftovers(service)) != first


@pytest.mark.usefixtures("in_us_east_1")
def test_the_triggerer_deletes_the_import_of_a_task_that_is_marked_failed(service, tasks, cancel):
    tasks.bedrock(earlier := service.add_package(model=QWEN)).run()
    service.phase_seconds = 0.2
    task = tasks.bedrock(service.add_package(model=QWEN), poll_interval=0.01).step()

    cancel(task, "failed")

    assert service.pending_changes == []
    assert [model.package.arn for model in service.imports.models] == [earlier]


@pytest.mark.parametrize("state", [None, "deferred"], ids=["cleared", "failover"])
def test_any_other_cancelled_trigger_changes_nothing(service, tasks, cancel, state):
    task = tasks.endpoint(service.add_package()).step()
    service.calls.clear()

    cancel(task, state)

    assert changes(service) == []


def test_a_mark_of_success_deletes_the_trial_and_nothing_else(service, tasks, cancel):
    earlier = tasks.serving()
    task = tasks.endpoint(service.add_package(), poll_interval=0.01).step().step()

    cancel(task, "success")

    assert [each.serves for each in service.endpoints.by_name.values()] == [[earlier]]


@pytest.mark.parametrize("how", ["retry", "clear", "clear with another package"])
def test_a_trial_that_a_killed_worker_left_is_taken_up_or_deleted(service, tasks, how):
    def die(chat):
        raise Crash

    tasks.serving()
    task = tasks.endpoint(service.add_package(), smoke_test=die)
    with pytest.raises(Crash):
        task.run()
    assert trials(service)

    task.arguments |= {"smoke_test": ["Hello?"]} | ({"model": service.add_package()} if "another" in how else {})
    (task if how == "retry" else task.clear()).run()

    assert [each.serves for each in service.endpoints.by_name.values()] == [[task.arguments["model"]]]


def test_a_cleared_task_that_is_then_refused_deletes_its_trial(service, tasks):
    earlier = tasks.serving()
    task = tasks.endpoint(service.add_package()).step().step()
    task.arguments["instance_type"] = "ml.t2.medium"

    with pytest.raises(errors.DeploymentFailedError, match="no hosting config"):
        task.clear().run()

    assert [each.serves for each in service.endpoints.by_name.values()] == [[earlier]]


def test_the_way_back_is_taken_even_after_execution_timeout(service, tasks):
    earlier = tasks.serving()
    service.script_deployment(DeploymentOutcome(hold=True))
    task = tasks.endpoint(service.add_package(), execution_timeout=timedelta(microseconds=1)).step()

    task.step(WaitOutcome.DEADLINE)
    service.pending_changes[0].finish()

    with pytest.raises(errors.DeploymentError, match=f"(?s)execution_timeout.*the earlier package, {earlier}"):
        task.run()
    assert service.endpoints["support"].serves == [earlier]


@pytest.mark.parametrize(("execution", "wait", "blamed"), [(60, 3600, "execution_timeout"), (3600, 60, "wait_timeout")])
def test_airflows_own_deferral_timeout_blames_the_limit_that_passed(service, tasks, execution, wait, blamed):
    """That timeout fires when no triggerer runs, and brings no event."""
    task = tasks.endpoint(service.add_package(), execution_timeout=timedelta(seconds=execution), wait_timeout=wait)
    task.step()

    with pytest.raises(errors.DeploymentError, match=blamed):
        task.step(no_triggerer=True).run()


def test_the_clear_of_another_task_does_not_start_a_deployment_over(service, tasks):
    asked = []
    task = tasks.endpoint(service.add_package(), smoke_test=lambda chat: bool(asked.append(chat)))
    with pytest.raises(errors.SmokeTestError):
        task.run()

    task.run_clears += 1
    with pytest.raises(errors.SmokeTestError):
        task.run()
    assert len(asked) == 1

    with pytest.raises(errors.SmokeTestError):
        task.clear().run()
    assert len(asked) == 2
