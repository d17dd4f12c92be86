"""Callers reach only models that have passed, no call fails, no setting is lost, and no trial is left.

A caller calls after every step, and a person edits the endpoint and the registry.
Workers pause on either side of every AWS call and every write of their state, so runs can overlap and crash anywhere.
What serves is read from the local service, never from a task or a tag.
"""

import json
import random
from collections import Counter

import pytest
from botocore.exceptions import ClientError

from airflow_agentrft import errors
from airflow_agentrft.jobs.submission.events import WaitOutcome
from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.local.service.serving.models import Models
from tests.serving.tasks import NOVA, QWEN, config_of, edit_config, leftovers, silent, trials
from tests.support.stepped_airflow import Table, Worker, pause

SEEDS, STEPS = 3, 100
LAYOUTS = {
    "merged": ("endpoint", {}),
    "adapter": ("endpoint", {"merged": False}),
    "named adapter": ("endpoint", {"merged": False}),
    "nova": ("endpoint", {"model": NOVA}),
    "import": ("bedrock", {"model": QWEN}),
    "nova in bedrock": ("bedrock", {"model": NOVA}),
}
FAULTS = [
    DeploymentOutcome(failure=DeploymentOutcome.NO_CAPACITY),
    DeploymentOutcome(failure="The container ran out of memory."),
]


class Run:
    """One task instance. Airflow retries it as often as it takes."""

    def __init__(self, task, package):
        self.task, self.package = task, package
        task.store = Table()
        self.worker, self.ended, self.outcome = None, False, WaitOutcome.ENDED
        #: What has served while the present worker ran.
        self.witnessed = set()

    def crash(self):
        if self.worker:
            self.worker.throw()
        self.worker = self.task.trigger = None


class World:
    def __init__(self, service, tasks, layout, seed, seen):
        self.service, self.tasks, self.chance, self.seen = service, tasks, random.Random(seed), seen
        self.kind, self.shape = LAYOUTS[layout]
        self.imports = layout == "import"
        self.arguments = {"adapter_name": "acme"} if layout == "named adapter" else {}
        self.component = {"named adapter": "support-adapter-acme", "nova": None}.get(layout, "support-model")
        service.reset()
        service.phase_seconds, self.neighbour = 0, None
        if self.arguments and seed.endswith(("0", "1")):
            self.neighbour = service.add_package(service.create_group("globex"), merged=False)
            tasks.endpoint(self.neighbour, adapter_name="globex").run()
        service.phase_seconds = 3600  # A change ends when `aws_finishes` says so.
        #: The clients of the caller and of the person, which never pause.
        self.runtime, self.sagemaker = service.client("sagemaker-runtime"), service.client()
        #: The KMS key that the person set last, and the config that holds it while AWS may still refuse it.
        self.key = self.pending_edit = None
        self.last_state = None
        self.good = [service.add_package(**self.shape) for _ in range(3)]
        self.bad = service.add_package(**self.shape, answers=silent)
        self.runs, self.returned, self.tested = [], [], set()

    def serving(self):
        """What the stable name leads to. An import has none."""
        if self.kind == "endpoint":
            endpoint = self.service.endpoints.by_name.get("support")
            held = endpoint and (endpoint.components.get(self.component) if self.component else endpoint)
            if not (held and held.answers and endpoint.answers):
                return set()
            return {(held.package if self.component else held.model.package).arn}
        deployments = self.service.custom_models.deployments
        active = [each for each in deployments if each.name == "support" and each.description["status"] == "Active"]
        return {each.package.arn for each in (*active, *self.service.imports.models)}

    def call(self, component):
        """The package that answers a caller, or None if the call fails."""
        try:
            reply = self.runtime.invoke_endpoint(
                EndpointName="support",
                ContentType="application/json",
                Body=json.dumps({"messages": [{"role": "user", "content": "Hi"}]}),
                **({"InferenceComponentName": component} if component else {}),
            )
        except ClientError:
            return None
        self.seen["answered"] += 1
        return json.load(reply["Body"])["choices"][0]["message"]["content"].rpartition(" ")[2].rstrip(".")

    def caller_calls(self):
        """Whenever AWS has changed since the last call."""
        endpoint = self.service.endpoints.by_name.get("support")
        parts = [endpoint, *endpoint.components.values()] if endpoint else []
        if (state := [(each.name, each.status, each.modified_at) for each in parts]) == self.last_state:
            return
        self.last_state, answer = state, self.call(self.component)
        assert answer is not None or not self.returned, "A call failed."
        assert answer is None or answer in self.tested, "A caller reached a model that has not passed."
        assert not self.neighbour or self.call("support-adapter-globex") == self.neighbour, "Another customer suffered."

    def act(self):
        actions = {self.start: 2, self.work: 18, self.aws_finishes: 12, self.crash: 2, self.clear: 1, self.time_out: 1}
        actions |= {self.edit_endpoint: 4, self.edit_registry: 1}
        self.chance.choices(list(actions), list(actions.values()))[0]()

    def edit_endpoint(self):
        """Not within a worker's step: AWS has no conditional update, so a change in that moment can be lost."""
        endpoint = self.service.endpoints.by_name.get("support")
        if not (endpoint and self.returned) or any(run.worker for run in self.runs):
            return
        if not any(each.busy for each in (endpoint, *endpoint.components.values())):
            self.seen["edit"] += 1
            self.pending_edit = f"by-hand-{self.seen['edit']}"
            edit_config(self.service, self.pending_edit, KmsKeyId=f"alias/{self.pending_edit}")

    def edit_registry(self):
        status = self.chance.choice(["Approved", "Rejected"])
        self.sagemaker.update_model_package(ModelPackageArn=self.chance.choice(self.good), ModelApprovalStatus=status)

    def check_settings(self):
        if self.pending_edit and config_of(self.service)["EndpointConfigName"] == self.pending_edit:
            self.key = f"alias/{self.pending_edit}"
        assert not self.key or config_of(self.service).get("KmsKeyId") == self.key, "A setting was lost."

    def active(self):
        return [run for run in self.runs if not run.ended]

    def start(self, package=None):
        if len(self.active()) >= 2:
            return None
        package = package or self.chance.choice([*self.good, self.bad])

        def smoke_test(chat):
            if answer := chat("Hello?"):
                self.tested.add(answer.split()[-1].rstrip("."))
            return bool(answer)

        self.runs.append(Run(getattr(self.tasks, self.kind)(package, smoke_test=smoke_test, **self.arguments), package))
        return self.runs[-1]

    def work(self, at_most=None):
        if ready := [run for run in self.active() if not self.waits(run)]:
            run = self.chance.choice(ready)
            for _ in range(at_most or self.chance.choice([self.chance.randint(1, 30), 1000])):
                if not self.step(run):
                    break

    def aws_finishes(self, faults=0.15):
        if self.service.pending_changes:
            outcome = self.chance.choice(FAULTS) if self.chance.random() < faults else DeploymentOutcome()
            self.chance.choice(self.service.pending_changes).finish(outcome)
            self.observe()

    def crash(self):
        if not any(run.worker for run in self.runs):
            self.work(at_most=5)
        if busy := [run for run in self.runs if run.worker]:
            self.seen["crash"] += 1
            self.chance.choice(busy).crash()

    def clear(self):
        if candidates := self.runs[-3:] if len(self.active()) < 2 else self.active():
            run = self.chance.choice(candidates)
            run.crash()
            run.task.clear()
            run.ended = False

    def time_out(self):
        if waiting := [run for run in self.active() if self.waits(run)]:
            self.chance.choice(waiting).outcome = WaitOutcome.DEADLINE

    def waits(self, run):
        pending = {change.name for change in self.service.pending_changes}
        return run.task.trigger and run.outcome is WaitOutcome.ENDED and run.task.trigger["job"]["name"] in pending

    def step(self, run):
        """To the worker's next pause. Returns whether it has more to do."""
        if run.worker is None:
            outcome, run.outcome, run.witnessed = run.outcome, WaitOutcome.ENDED, self.serving()
            run.worker = Worker(lambda: run.task.step(outcome))
        try:
            run.worker.switch()
        except errors.DeploymentError as error:
            self.check_failure(run, error)
        except errors.InvalidInputError as error:
            if f"{run.package} is rejected" not in str(error):
                raise
            run.ended = True
        else:
            self.observe()
            if run.worker:
                return True
            if not run.task.trigger:
                self.check_success(run)
        run.worker = None
        return False

    def observe(self):
        serving = self.serving()
        assert serving or not self.returned, "What served is gone."
        assert self.imports or serving <= self.tested, "Callers can reach a model that has not passed."
        if self.kind == "endpoint":
            self.caller_calls()
            self.check_settings()
        for run in self.runs:
            run.witnessed |= serving

    def check_success(self, run):
        self.seen["success"] += 1
        assert run.task.output["model_package_arn"] == run.package
        assert run.package in run.witnessed & self.tested, "It returned a package that did not serve, or did not pass."
        self.returned.append(run.package)
        run.ended = True

    def check_failure(self, run, error):
        status = run.task.status
        self.seen[status["state"]] += 1
        self.seen["taken over"] += "A later run" in str(error)
        assert not isinstance(error, errors.SmokeTestError) or run.package == self.bad, "It blamed a good model."
        if claimed := status["serving_package_arn"]:
            assert claimed in run.witnessed & self.tested, "It says that something serves which does not."
        run.ended = run.task.instance.is_final(error)
        assert not (run.ended and status["state"] == "unfinished")

    def finish(self):
        for _ in range(400):
            self.aws_finishes(faults=0)
            self.work()
            if not self.active() and not self.service.pending_changes:
                return
        raise AssertionError("The runs never end.")

    def check_the_end(self):
        """With every task ended, nothing untested serves and nothing is half-made."""
        self.finish()
        serving = self.serving()
        if self.imports:  # An import cannot be stopped, so one may outlive its task. No caller knows its ARN.
            assert set(self.returned[-1:]) <= serving
            return
        assert serving <= self.tested
        assert trials(self.service) == []
        stable = len(self.service.endpoints.by_name) + len(self.service.custom_models.deployments)
        assert len(serving) == stable or self.arguments  # A shared endpoint outlives one adapter's failure.
        for endpoint in self.service.endpoints.by_name.values():
            definitions = self.service.api(Models)
            models = [each.model for each in (endpoint, *endpoint.components.values()) if each.model]
            assert all(model.description["ModelName"] in definitions.models for model in models)
            assert endpoint.config["EndpointConfigName"] in definitions.configs

    def check_that_it_still_works(self):
        """Whatever came before, a bad model changes nothing, a good one serves, and a delete leaves nothing."""
        before = self.serving()
        self.start(self.bad)
        self.finish()
        assert self.imports or self.serving() == before
        self.sagemaker.update_model_package(ModelPackageArn=self.good[0], ModelApprovalStatus="Approved")
        run = self.start(self.good[0])
        self.finish()
        assert run.task.output
        assert self.imports or self.serving() == {run.package}
        if self.kind == "endpoint":
            self.service.phase_seconds = 0
            self.tasks.delete().run()
            assert [each for each in leftovers(self.service) if not each.startswith("by-hand")] == []


@pytest.fixture
def pausing(hook, in_us_east_1):
    for name in ("sagemaker", "sagemaker-runtime", "bedrock", "bedrock-runtime"):
        for event in ("before-send", "after-call"):
            hook.client(name).meta.events.register(event, pause)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_overlaps_crashes_and_faults_never_leave_the_wrong_package(service, tasks, pausing, layout):
    seen = Counter()
    for seed in range(SEEDS):
        world = World(service, tasks, layout, f"{layout}/{seed}", seen)
        try:
            if seed % 3 == 1:  # Most of an endpoint's life comes after its first deployment.
                world.start(world.good[0])
                world.finish()
            for _ in range(STEPS):
                world.act()
            world.check_the_end()
            world.check_that_it_still_works()
        except Exception as error:
            error.add_note(f"Seed {seed}")
            raise
        finally:
            for run in world.runs:
                run.crash()

    assert {"success", "crash", "failed", "smoke_test_failed"} <= set(+seen), seen
    assert LAYOUTS[layout][0] != "endpoint" or (seen["answered"] and seen["edit"]), seen
