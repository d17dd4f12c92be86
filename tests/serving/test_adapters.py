"""Many customers' adapters on one base model."""

import pytest

from airflow_agentrft import errors
from airflow_agentrft.jobs.submission.events import WaitOutcome
from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.serving import names
from tests.serving.tasks import NOVA, QWEN, changes, leftovers, public_changes, silent, trials


@pytest.fixture
def package_of(service):
    groups = {}

    def add(customer, **shape):
        groups.setdefault(customer, None)
        groups[customer] = groups[customer] or service.create_group(f"customer-{len(groups)}")
        return service.add_package(groups[customer], merged=False, **shape)

    return add


def answer(hook, customer):
    return hook.chat({"endpoint_name": "support", "inference_component_name": f"support-adapter-{customer}"}, "Hi")


def test_one_customer_is_deployed_rolled_back_and_deleted_alone(service, tasks, hook, package_of):
    first, other = package_of("acme"), package_of("globex")
    result = tasks.endpoint(first, adapter_name="acme", tags={"customer": "acme"}).run()
    tasks.endpoint(other, adapter_name="globex").run()
    assert result["inference_component_name"] == "support-adapter-acme"
    service.calls.clear()

    with pytest.raises(errors.SmokeTestError, match=f"adapter acme serves the earlier package, {first}"):
        tasks.endpoint(package_of("acme", answers=silent), adapter_name="acme").run()
    assert public_changes(service) == []
    for package in (package_of("acme"), package_of("acme"), first):
        tasks.endpoint(package, adapter_name="acme").run()
        assert package in answer(hook, "acme")
    task = tasks.endpoint(package_of("acme"), adapter_name="acme").until("Updating support-adapter-acme")
    with pytest.raises(errors.DeploymentError, match="wait_timeout"):
        task.step(WaitOutcome.DEADLINE).run()
    assert first in answer(hook, "acme")
    for _ in range(2):
        tasks.delete(adapter_name="acme").run()

    assert not [call for call in service.calls if "globex" in str(call.params)]
    assert (service.endpoints["support"].serves, trials(service)) == ([other], [])
    with pytest.raises(Exception, match="not found"):
        answer(hook, "acme")
    tasks.delete().run()
    assert leftovers(service) == []


@pytest.mark.parametrize("bad_one_runs_ahead", [False, True])
def test_25_tasks_at_once_share_one_new_endpoint(service, tasks, hook, package_of, bad_one_runs_ahead):
    packages = {f"c{n}": package_of(n, answers=None if n else silent) for n in range(25)}
    running = [tasks.endpoint(package, adapter_name=name).step() for name, package in packages.items()]
    bad, failures = running[0], []

    while running:
        for task in list(running):
            try:
                task.run() if task is bad and bad_one_runs_ahead else task.step()
            except errors.SmokeTestError:
                failures.append(task)
            if not task.trigger:
                running.remove(task)

    assert (failures, list(service.endpoints.by_name), trials(service)) == ([bad], ["support"], [])
    assert len(service.endpoints["support"].components) == 25
    assert all(package in answer(hook, name) for name, package in list(packages.items())[1:])


def test_the_calls_for_one_adapter_do_not_grow_with_the_others(service, tasks, package_of):
    tasks.endpoint(package_of("acme"), adapter_name="acme").run()
    tasks.endpoint(package_of("acme"), adapter_name="acme").run()
    endpoint, client, counts = service.endpoints["support"], service.client(), []
    own = endpoint.components["support-adapter-acme"]
    like_it = {"EndpointName": "support", "Specification": own.specifications[0]}
    ours = [{"Key": key, "Value": value} for key, value in service.account().tags[own.arn].items()]

    for adapters in (25, 250):
        for number in range(len(endpoint.components), adapters + 1):
            client.create_inference_component(InferenceComponentName=f"support-adapter-{number}", Tags=ours, **like_it)
        task = tasks.endpoint(package_of("acme"), adapter_name="acme")
        service.calls.clear()
        task.run()
        counts.append(len(service.calls))

    print("AWS calls for one update, at 25 and at 250 adapters:", counts)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("cause", ["smoke test", "base"])
def test_a_first_adapter_that_fails_leaves_no_endpoint(service, tasks, package_of, cause):
    if cause == "base":
        service.script_deployment(DeploymentOutcome(failure="CUDA OOM"), kind="component")

    with pytest.raises(errors.DeploymentFailedError, match="nothing of it bills"):
        tasks.endpoint(package_of("acme", answers=silent), adapter_name="acme").run()

    assert leftovers(service) == []


def test_a_customer_with_no_adapter_is_given_the_base_by_its_own_name(service, tasks, hook, package_of):
    result = tasks.endpoint(service.model, adapter_name="acme").run()
    assert "-base-" in result["inference_component_name"]
    assert "base model" in hook.chat(result, "Hi")

    with pytest.raises(errors.SmokeTestError, match="The endpoint stays"):
        tasks.endpoint(package_of("acme", answers=silent), adapter_name="acme").run()
    tasks.endpoint(package := package_of("acme"), adapter_name="acme").run()
    assert package in answer(hook, "acme")

    with pytest.raises(errors.InvalidInputError, match="the base model cannot replace"):
        tasks.endpoint(service.model, adapter_name="acme").run()


@pytest.mark.parametrize(
    ("customer", "shape", "arguments", "message"),
    [
        ("globex", {}, {}, "adapter acme serves the group.*take_over"),
        ("acme", {"model": QWEN}, {}, "share another base model"),
        ("acme", {"model": NOVA}, {"endpoint_name": "other"}, "cannot be one of many adapters"),
        ("acme", {}, {"adapter_name": None}, "serves named adapters"),
        ("acme", {}, {"environment": {"OPTION_MAX_LORAS": 8}}, "on which every adapter"),
        ("acme", {}, {"instance_type": "ml.p5.48xlarge"}, "on which every adapter"),
    ],
)
def test_a_task_that_would_touch_other_customers_is_refused(
    service, tasks, package_of, customer, shape, arguments, message
):
    tasks.endpoint(package_of("acme"), adapter_name="acme").run()
    task = tasks.endpoint(package_of(customer, **shape), **{"adapter_name": "acme"} | arguments)
    service.calls.clear()

    with pytest.raises(errors.InvalidInputError, match=message):
        task.run()

    assert changes(service) == []


def test_an_adapter_name_that_renders_empty_deletes_nothing(service, tasks, package_of):
    tasks.endpoint(package_of("acme"), adapter_name="acme").run()

    with pytest.raises(errors.InvalidInputError, match="adapter_name must be"):
        tasks.delete(adapter_name="").run()

    assert service.endpoints["support"].serves


def test_names_that_look_alike_get_different_components():
    customers = ["acme-inc", "Acme-Inc", "acme_inc", "acme inc", "acme--inc", "ü", "ö", "a" * 100, "a" * 101]

    components = {names.adapter("support", each) for each in customers}

    assert len(components) == len(customers)
    assert all(names.endpoint_name(each) for each in components)
