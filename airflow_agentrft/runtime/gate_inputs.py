"""Finds the evaluations that a gate's scores came from, their rows, and how many models competed on those rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, XComArg

from airflow_agentrft.errors import InvalidInputError, MissingScoresError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.results.rows import ScoredRow, read_rows
from airflow_agentrft.registry.evaluation import EvaluationSetup, score_differences
from airflow_agentrft.registry.noise import UnpairedGain
from airflow_agentrft.registry.pairs import MetricPairs, PairedRows
from airflow_agentrft.registry.rules import Rules
from airflow_agentrft.registry.verdict import RowFiles, Verdict
from airflow_agentrft.runtime import comparison, loops, upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.upstream import Instance, RunReader, Task
from airflow_agentrft.runtime.xcom_values import JobStatus

if TYPE_CHECKING:
    from airflow_agentrft.hooks.customization import CustomizationHook

Scores = Mapping[str, Any]


@dataclass
class _Evaluation:
    instance: Instance
    setup: EvaluationSetup

    @cached_property
    def scores(self) -> Scores:
        return self.instance.pull() or {}

    @property
    def connection(self) -> Json | None:
        stored = self.instance.pull(JobStatus.key)
        return asdict(JobStatus.from_json(stored).aws) if stored else None


class GateInputs:
    """:param hook_for: Gives the hook to use, from the settings of the one that an evaluation used."""

    def __init__(
        self,
        context: Context,
        gate: Task,
        scores: Scores,
        baseline: Scores | None,
        hook_for: Callable[[Json | None], CustomizationHook],
    ) -> None:
        self._context, self._gate, self._hook_for = context, gate, hook_for
        self._scores, self._baseline = scores, baseline
        self._entrants = self._evaluations("scores", scores)
        # The user's own task may have picked one of several evaluations.
        picked = [each for each in self._entrants if len(self._entrants) > 1 and each.scores == scores]
        self._candidates = picked or self._entrants
        self._baselines = self._evaluations("baseline", baseline) if baseline is not None else []
        self._read: dict[tuple[str, str], PairedRows] = {}

    def judge(self, rules: Rules) -> Verdict:
        """Raises if the gate is wired wrongly, or the two sides were not scored alike."""
        paired, files = {}, {}
        if rules.min_gain and self._baseline is not None:
            self._refuse_crossed_wires()
            for metric in rules.min_gain:
                if found := self._rows_behind(metric, rules):
                    paired[metric], files[metric] = found
            rules = replace(rules, tries=self._tries())
        # Paired rows leave out what only one side has. Two totals cannot.
        if differences := score_differences(self._scores, self._baseline or {}):
            if rules.min_gain and len(paired) < len(rules.min_gain):
                raise _unfair(differences)
            differences = [f"The comparison may be unfair. {each}" for each in differences]
        verdict = rules.judge(self._scores, self._baseline, paired, self._coverage(rules))
        baselines = {each.setup.model for each in self._baselines}
        verdict = replace(
            verdict,
            warnings=differences + verdict.warnings,
            candidates={each.instance.id.task_id: each.setup.model for each in self._candidates if each.setup.model},
            baseline_model=baselines.pop() if len(baselines) == 1 else None,
            row_files=files,
        )
        if verdict.baseline_model and verdict.baseline_model in verdict.candidates.values():
            verdict.warnings.append(f"Both sides scored the same model, {verdict.baseline_model}.")
        if rules.min_gain:
            expected = comparison.expected_in_use(self._context, self._gate, has_baseline=self._baseline is not None)
            verdict = replace(verdict, expected_in_use=expected)
        return verdict

    def candidate(self) -> str | None:
        """The model whose scores the gate was given. None if that is not known, or if there are several."""
        models = {each.setup.model for each in self._candidates if each.setup.model}
        if not models:  # The user's own task scored what a trainer made.
            trainers = comparison.producers(self._gate, "scores", TaskKind.JOB)
            instances = RunReader(self._context).instances(*trainers) if trainers else []
            models = {model for each in instances if (model := each.pull("output_model_package_arn"))}
        return models.pop() if len(models) == 1 else None

    def candidates_hook(self) -> CustomizationHook:
        return self._hook_for(self._candidates[0].connection if self._candidates else None)

    def _evaluations(self, argument: str, scores: Scores) -> list[_Evaluation]:
        found = comparison.evaluations_behind(self._context, self._gate, argument, scores)
        return [_Evaluation(instance, comparison.setup_of(instance)) for instance in found]

    def _refuse_crossed_wires(self) -> None:
        gate = self._gate
        ours, theirs = upstream.references(gate, "scores"), upstream.references(gate, "baseline")
        if ours == theirs and self._scores == self._baseline and self._candidates:
            raise InvalidInputError(comparison.same_sides(self._candidates[0].instance.task))
        sides = ([each.instance.task for each in side] for side in (self._candidates, self._baselines))
        if mistake := comparison.swapped_sides(*sides):
            raise InvalidInputError(mistake)

    def _coverage(self, rules: Rules) -> dict[str, tuple[int, int]]:
        """For each metric with a floor or a ceiling, how many rows have a score, and how many there are."""
        found = {}
        for metric in (*rules.floors, *rules.ceilings):
            source, name = self._source(metric, "scores", self._scores, self._candidates)
            if source and name in source.setup.rows_scored:
                found[metric] = source.setup.rows_scored[name], source.setup.rows
        return found

    def _rows_behind(self, metric: str, rules: Rules) -> tuple[MetricPairs, RowFiles] | None:
        baseline = self._baseline or {}
        ours, name = self._source(metric, "scores", self._scores, self._candidates)
        theirs, their_name = self._source(metric, "baseline", baseline, self._baselines)
        if ours is None or theirs is None or name != their_name:
            if len(self._candidates) == len(self._baselines) == 1:  # The user's own task worked the number out.
                _check_alike(self._candidates[0], self._baselines[0])
            return None
        _check_alike(ours, theirs)
        if not (ours.setup.rows_uri and theirs.setup.rows_uri):
            if lacking := next((each for each in (ours, theirs) if each.setup.rows_problem), None):
                self._require_errors(metric, rules, f"{lacking.instance.label}: {lacking.setup.rows_problem}")
            return None
        hook, uris = self._hook_for(ours.connection), (theirs.setup.rows_uri, ours.setup.rows_uri)
        if uris not in self._read:
            self._read[uris] = PairedRows(
                _without_text(read_rows(uris[0], self._hook_for(theirs.connection).client("s3"))),
                _without_text(read_rows(uris[1], hook.client("s3"))),
            )
        if not self._read[uris].metrics:
            self._require_errors(metric, rules, "AWS left the answers, but no score for each row.")
        if name not in self._read[uris].metrics:
            return None
        lower = rules.mode(metric) == "min"
        pairs = self._read[uris].on(name, lower_is_better=lower)
        return pairs, RowFiles(name, lower, *uris, hook.settings(), pairs.digest)

    def _require_errors(self, metric: str, rules: Rules, why: str) -> None:
        """Fail if an evaluation has lost its rows. Otherwise the gate would accept its gain without a test of noise."""
        if rules.tests_gains and UnpairedGain.of(metric, 0, self._scores, self._baseline or {}) is None:
            raise MissingScoresError(
                f"A gain in {metric} cannot be told from noise without scored rows or {metric}_stderr. {why} "
                "Fix that and clear the evaluation, or set confidence=False to go by the measured gain."
            )

    def _source(
        self, metric: str, argument: str, scores: Scores, evaluations: list[_Evaluation]
    ) -> tuple[_Evaluation | None, str]:
        """The evaluation that reported this very number, and its name for it. A number that was changed has no rows."""
        name, written = metric, upstream.argument(self._gate, argument)
        if isinstance(written, Mapping) and isinstance(written.get(metric), XComArg):  # {"quality": after.output["f1"]}
            task, key = next(XComArg.iter_xcom_references(written[metric]))
            task_id = (comparison.starter_of(task) or task).task_id
            if direct := [each for each in evaluations if each.instance.id.task_id == task_id]:
                name, evaluations = key, direct
        same = (each for each in evaluations if name in each.scores and each.scores[name] == scores.get(metric))
        return next(same, None), name

    def _tries(self) -> int:
        """How many models get a chance to pass on these rows: the rounds of a loop, times the trials of a sweep."""
        gate, reader = self._gate, RunReader(self._context)
        counts = [1, len({each.setup.model for each in self._entrants})]
        # Each mapped candidate is a try, unless each has a baseline of its own.
        shares_baseline = not any(map(upstream.is_mapped, upstream.sources(gate, "baseline")))
        for task in comparison.producers(gate, "scores", TaskKind.JOB):
            if not loops.in_same_loop(gate, task):
                counts.append(loops.rounds(task))
            if shares_baseline and upstream.is_mapped(task):
                counts.append(reader.count(task))
        for candidate in self._candidates:
            for choice in upstream.trace(candidate.instance.task, "model", TaskKind.SELECTION | TaskKind.JOB):
                if is_kind(choice, TaskKind.SELECTION):
                    counts.append(self._trials_on_same_rows(choice, candidate.setup))
        return loops.rounds(gate) * max(counts)

    def _trials_on_same_rows(self, choice: Task, setup: EvaluationSetup) -> int:
        """A sweep's other trials count as tries only if its winner was picked on these same rows."""
        evaluators = [task for task in upstream.sources(choice, "trials") if is_kind(task, TaskKind.EVALUATION)]
        instances = RunReader(self._context).instances(*evaluators, all_iterations=True) if evaluators else []
        return sum(_same_rows(comparison.setup_of(each), setup) for each in instances if each.state == "success")


def _same_rows(one: EvaluationSetup, other: EvaluationSetup) -> bool:
    if one.data is None or other.data is None:
        return True
    if not one.data and not other.data:
        return one.settings.get("task") == other.settings.get("task")
    return any(ours.same_as(theirs) for ours in one.data for theirs in other.data)


def _check_alike(candidate: _Evaluation, baseline: _Evaluation) -> None:
    if differences := candidate.setup.differences(baseline.setup):
        raise _unfair(differences)


def _unfair(differences: list[str]) -> InvalidInputError:
    return InvalidInputError(
        f"The two sides differ in more than the model. {' '.join(differences)} "
        "Give both evaluations the same data, scorer and settings, and clear them."
    )


def _without_text(rows: Iterator[ScoredRow]) -> Iterator[ScoredRow]:
    for row in rows:
        row.drop_text()
        yield row
