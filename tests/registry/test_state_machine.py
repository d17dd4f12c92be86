"""The model in use changes only to one that beat the model then in use, or because a person wanted it."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from airflow_agentrft import CustomizationHook, PromoteModelOperator
from airflow_agentrft.operators import registry
from airflow_agentrft.registry import turns
from airflow_agentrft.registry.promote import Promotion
from airflow_agentrft.registry.writer import STATE_KEY
from airflow_agentrft.runtime import comparison, upstream_verdicts
from tests.registry import runs
from tests.support.registry import Clock, decide
from tests.support.stepped_airflow import pausing_clients
from tests.support.variables import fake_variables

pytestmark = pytest.mark.slow

SEEDS, STEPS = 50, 75
OUTCOMES = ("in use now", "but the model is now", "that stands", "did not pass", "not a first run")


class Team:
    """What is allowed is worked out here from the packages' true quality, and never read from a task."""

    def __init__(self, service, seed, seen):
        service.reset()
        self.service, self.chance, self.seen = service, random.Random(seed), seen
        self.dags = [runs.retraining(service), runs.rollback(service), runs.rejection_of_the_latest(service)]
        self.runs = []
        #: The runs whose write is under way while someone else has changed the registry.
        self.racing = set()
        #: Approvals that did not earn their place, which the same task must take back.
        self.unearned = {}
        self.rejected_by = defaultdict(set)
        self.written = defaultdict(set)

    def statuses(self):
        return {package.arn: package.approval for package in self.service.packages()}

    def beats_what_it_displaces(self, arn):
        packages = self.service.packages()
        position = [package.arn for package in packages].index(arn)
        approved = [package for package in packages[:position] if package.approval == "Approved"]
        outranked = any(package.approval == "Approved" for package in packages[position + 1 :])
        return outranked or not approved or packages[position].quality - approved[-1].quality > runs.MIN_GAIN - 1e-9

    def act(self):
        actions = {self.start: 3, self.work: 12, self.race: 2, self.crash: 1, self.clear: 3, self.person_decides: 1}
        actions |= {self.lose_baseline: 1, self.train_again: 1, self.repeat: 1}
        self.chance.choices(list(actions), list(actions.values()))[0]()

    def start(self):
        """On schedule, by hand or as a backfill: nothing limits how many are active."""
        dag = self.chance.choices(self.dags, [8, 1, 1])[0]
        self.runs.append(runs.Run(dag, f"run-{len(self.runs)}", self.service, self.chance))

    def active(self):
        return [run for run in self.runs if run.next_task]

    def work(self):
        if active := self.active():
            run = self.chance.choice(active)
            for _ in range(self.chance.choice([1, 3, 10, 100])):
                if run.next_task:
                    self.step(run)

    def race(self):
        """Two runs reach their writes, and take turns call by call."""
        pair = self.chance.sample(self.active(), min(2, len(self.active())))
        for run in pair:
            while run.next_task not in ("write", None):
                self.step(run)
        while waiting := [run for run in pair if run.next_task]:
            self.step(self.chance.choice(waiting))

    def start_a_race(self):
        """While nothing is in use both runs pass their gates, so this is when writes most often collide."""
        self.runs += [runs.Run(self.dags[0], name, self.service, self.chance) for name in ("first", "second")]
        self.race()

    def collide_with_a_person(self):
        """Promotions take turns, so only a person can approve a better model between a promotion's check and write."""
        better = self.service.add_package(quality=1)
        run = runs.Run(self.dags[0], "collides", self.service, self.chance)
        while run.next_task and run.stores["write"].get(STATE_KEY, {}).get("phase") != "writing":
            self.step(run)
        self.runs.append(run)
        self.person_decides(better)
        while run.next_task:
            self.step(run)

    def crash(self):
        if busy := [run for run in self.runs if run.worker]:
            self.chance.choice(busy).crash()

    def clear(self):
        if not self.runs:
            return
        run = self.chance.choice(self.runs)
        first = run.dag.task_dict[self.chance.choice(list(run.states))]
        downstream = first.get_flat_relative_ids(upstream=False)
        run.clear([first.task_id, *self.chance.choice([downstream, downstream, ["write"], []])])
        self.unearned.pop(run, None)

    def lose_baseline(self):
        """Someone marks the baseline's evaluation as a success before it has run."""
        if waiting := [run for run in self.active() if run.states.get("before", "absent") is None]:
            self.chance.choice(waiting).states["before"] = "success"

    def train_again(self):
        """Just before the write, someone clears the trainer alone, so the verdict is on another model."""
        if retrainings := [run for run in self.active() if "sft" in run.states]:
            run = self.chance.choice(retrainings)
            while run.next_task not in ("write", None):
                self.step(run)
            run.clear(["sft"])
            self.unearned.pop(run, None)

    def repeat(self):
        """The latest run that has written goes again, often after a person has reversed what it wrote."""
        if run := next((run for run in reversed(self.runs) if run.states["write"] == "success"), None):
            if self.chance.random() < 0.5:
                self.person_decides(run.xcoms["write"]["return_value"])
            run.clear(["write"] if run.candidate else list(run.states))
            while run.next_task:
                self.step(run)

    def person_decides(self, arn=None):
        if packages := [package for package in self.service.packages() if arn in (None, package.arn)]:
            package = self.chance.choice(packages[-4:])
            decide(self.service, package.arn, "Rejected" if package.approval == "Approved" else "Approved")
            self.racing |= {run for run in self.runs if run.worker}
            self.unearned = {run: arn for run, arn in self.unearned.items() if arn != package.arn}

    def step(self, run):
        task, before = run.next_task, self.statuses()
        if run.worker is None:
            self.racing.discard(run)
        run.step()
        for arn, status in self.statuses().items():
            if status != before.get(arn):
                self.check_write(run, task, arn, before[arn], status)
                self.racing |= {other for other in self.runs if other.worker and other is not run}
        if run.worker is None:
            self.seen.update(outcome for outcome in OUTCOMES if outcome in str(run.error))
            if task == "write" and (arn := self.unearned.pop(run, None)):
                stays = self.statuses()[arn] == "Approved"
                assert not stays or self.beats_what_it_displaces(arn), "An approval that collided was not withdrawn."

    def check_write(self, run, task, arn, before, status):
        self.seen[f"{run.dag.dag_id}.{task}: {status}"] += 1
        if task == "review":
            assert status != "Approved"
            assert before != "Approved" or run in self.racing
        elif run.dag.dag_id != "retrain":
            self.rejected_by[run].add(arn)
            assert len(self.rejected_by[run]) == 1, "A rollback went back twice."
        elif status == "Approved":
            assert arn == run.candidate
            assert before != "Rejected" or run in self.racing, "A promotion overruled a rejection."
            if not self.beats_what_it_displaces(arn):
                assert run in self.racing, "A model that is no better took over."
                self.unearned[run] = arn
        else:
            self.written[run].discard((arn, "Approved"))
            return
        assert task == "review" or (arn, status) not in self.written[run], "A repeat undid a later decision."
        if task == "write":
            self.written[run].add((arn, status))


@pytest.fixture
def aws(service, monkeypatch):
    fake_variables(monkeypatch)
    monkeypatch.setattr(CustomizationHook, "aws", pausing_clients())
    monkeypatch.setattr(turns, "time", Clock(turns.TURN_SECONDS / 4))
    monkeypatch.setattr("airflow.providers.standard.operators.hitl.upsert_hitl_detail", lambda **_: None)


def play(service):
    """Returns how often each outcome came about."""
    seen = Counter()
    for seed in range(3):  # A reviewer may reject the candidate first.
        Team(service, seed, seen).collide_with_a_person()
    for seed in range(SEEDS):
        team = Team(service, seed, seen)
        try:
            team.start_a_race()
            for _ in range(STEPS):
                team.act()
        except AssertionError as error:
            error.add_note(f"Seed {seed}")
            raise
        finally:
            for run in team.runs:
                run.crash()
    return seen


def test_the_model_in_use_never_gets_worse_by_accident(service, aws):
    seen = play(service)

    writes = ["retrain.write: Approved", "retrain.write: PendingManualApproval", "retrain.review: Rejected"]
    assert {*OUTCOMES, *writes, "rollback.write: Rejected", "reject.write: Rejected"} <= set(seen), seen


def skipped(real):
    return lambda *_: None


def only_passing(real):
    return lambda *given: [verdict for verdict in real(*given) if verdict.passed]


def unless_lost(real):
    return lambda *given, has_baseline: real(*given, has_baseline=True) if has_baseline else []


def forgetful(real):
    return lambda sagemaker, writer, *given: real(sagemaker, replace(writer, load=dict, first_try=True), *given)


@pytest.mark.parametrize(
    ("owner", "safeguard", "weakened", "violation"),
    [
        (Promotion, "_check_model_in_use", skipped, "no better took over"),
        (Promotion, "_withdraw_if_overtaken", skipped, "not withdrawn"),
        (Promotion, "_respect_decisions", skipped, "overruled a rejection|undid a later decision"),
        (upstream_verdicts, "read_verdicts", only_passing, "no better took over"),
        (upstream_verdicts, "_about", lambda real: lambda *given: given[-1], "no better took over"),
        (comparison, "expected_in_use", unless_lost, "no better took over"),
        (PromoteModelOperator, "_first_target", lambda real: lambda task, _: task.model, "went back twice"),
        (registry, "roll_back", forgetful, "went back twice"),
    ],
    ids=["stale baseline", "collision", "repeat", "rejected", "other model", "lost baseline", "rejection", "rollback"],
)
def test_the_machine_fails_without_each_safeguard(service, aws, monkeypatch, owner, safeguard, weakened, violation):
    monkeypatch.setattr(owner, safeguard, weakened(getattr(owner, safeguard)))

    with pytest.raises(AssertionError, match=violation):
        play(service)
