"""Runs `gepa.optimize` under our stop conditions, with saving, tracking, and a check that reflection works."""

import logging
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
from gepa.api import optimize
from gepa.core.adapter import EvaluationBatch
from gepa.core.data_loader import ListDataLoader

from airflow_agentrft.agents.search.problem import Problem, digest
from airflow_agentrft.agents.search.state import SearchProgress, StateStore
from airflow_agentrft.agents.search.tracking import Tracker
from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.stopping import History, Point, StopCondition, existing_files

log = logging.getLogger(__name__)

BEST_SCORE, CANDIDATE_SCORE = "best_score_on_valset", "val_program_average"
_STATE_FILE = "gepa_state.bin"
_TRIES_FOR_A_FIRST_REFLECTION = 3


class ReflectionFailedError(AgentRFTError):
    """No new prompt was ever proposed. GEPA alone would hand the starting prompts back as a success."""


class SearchInterruptedError(AgentRFTError):
    """The task was killed."""


def stop_problems(condition: object) -> list[str]:
    if not isinstance(condition, StopCondition):
        return [f"stop_when must be a stop condition, such as MaxMetricCalls(500), not {condition!r}."]
    return condition.problems("prompt_search") + [
        f"A prompt search has no metric {name!r}. Use {BEST_SCORE!r} or {CANDIDATE_SCORE!r} in stop_when."
        for name in condition.metrics - {BEST_SCORE, CANDIDATE_SCORE}
    ]


class _Batch(list[Any]):
    """Examples, marked with the set that they came from, since the training and validation sets may overlap."""

    phase = "train"
    ids: Sequence[int] = ()


class _Loader(ListDataLoader[Any]):
    def __init__(self, rows: Sequence[Any], phase: str) -> None:
        super().__init__(rows)
        self._phase = phase

    def fetch(self, ids: Sequence[int]) -> list[Any]:
        batch = _Batch(super().fetch(ids))
        batch.phase, batch.ids = self._phase, list(ids)
        return batch


class Search:
    """Runs one search. GEPA gets this object as its adapter, stopper, logger and callbacks, so it sees every call."""

    def __init__(
        self,
        problem: Problem,
        stop_when: StopCondition,
        *,
        store: StateStore | None,
        tracker: Tracker | None,
        interrupted: threading.Event,
        s3_client_factory: Callable[[], Any],
        redact: Callable[[str], str],
    ) -> None:
        self._redact = redact
        self._problem, self._stop_when, self._store, self._tracker = problem, stop_when, store, tracker
        self._interrupted, self._s3_client_factory = interrupted, s3_client_factory
        self._progress = SearchProgress(problem.fingerprint, adapter_code=problem.adapter_code)
        self._resuming = False
        self._generation = 0
        self._latest_tags: dict[str, str] = {}
        self._reflection_error = "it returned no new text"
        self._stop_reason: str | None = None
        proposer = getattr(problem.adapter, "propose_new_texts", None)
        self.propose_new_texts = proposer and self._noting_errors(proposer)

    def run(self) -> dict[str, Any]:
        try:
            result = self._optimize()
        except BaseException as error:
            killed = self._interrupted.is_set()
            if self._tracker:
                self._tracker.end("KILLED" if killed else "FAILED", {"error": type(error).__name__})
            if killed and isinstance(error, Exception):
                later = f"A retry resumes from {self._store.uri}." if self._store else "Set state_uri to resume one."
                raise SearchInterruptedError(
                    f"The search was killed in iteration {self._generation}. {later}"
                ) from None
            raise
        best = {
            "prompts": result.best_candidate,
            "score": result.val_aggregate_scores[result.best_idx],
            "starting_score": result.val_aggregate_scores[0],
            "stop_reason": self._stop_reason,
            "iterations": self._generation,
            "candidates": len(result.candidates),
            "metric_calls": result.total_metric_calls,
        }
        log.info("Stopped because %s. Score: %g, from %g.", self._stop_reason, best["score"], best["starting_score"])
        if self._tracker:
            texts = {f"best.{name}": text for name, text in result.best_candidate.items()}
            self._tracker.end("FINISHED", {"stop_reason": str(self._stop_reason), **texts})
        return best

    def _optimize(self) -> Any:
        problem = self._problem
        ourselves: Any = self
        with TemporaryDirectory() as run_dir:
            self._state_file = Path(run_dir, _STATE_FILE)
            if self._store and (saved := self._store.load(self._progress)):
                log.info("Resuming the search from %s", self._store.uri)
                self._progress, self._resuming = saved[0], True
                self._state_file.write_bytes(saved[1])
                if self._tracker:
                    self._tracker.run_id = self._progress.mlflow_run_id
            return optimize(
                seed_candidate=dict(problem.prompts),
                trainset=_Loader(problem.trainset, "train"),
                valset=_Loader(problem.valset, "validation"),
                adapter=ourselves,
                reflection_lm=self._noting_errors(self._reflect) if problem.reflect else None,
                stop_callbacks=self._should_stop,
                logger=self,
                callbacks=[ourselves],
                run_dir=run_dir,
                **problem.options,
            )

    def _should_stop(self, gepa_state: Any) -> bool:
        """GEPA asks this before each iteration. Unlike a callback, it may raise."""
        state, progress, step = gepa_state, self._progress, gepa_state.i + 1
        self._generation = step
        scores = state.program_full_scores_val_set
        progress.candidate_steps += [step] * (len(scores) - len(progress.candidate_steps))
        found = [Point(at, score) for at, score in zip(progress.candidate_steps, scores, strict=True)]
        best = [Point(at, max(point.value for point in found if point.step <= at)) for at in range(step + 1)]
        if self._tracker:
            newest = {CANDIDATE_SCORE: found[-1].value} if found[-1].step == step else {}
            counts = {"total_metric_calls": state.total_num_evals, "candidates": len(scores)}
            self._tracker.log_scores({BEST_SCORE: best[-1].value, **newest, **counts}, step)
            progress.mlflow_run_id = self._tracker.run_id
        self._save(state)
        self._check_interrupt()
        history = History(
            elapsed=time.time() - progress.started_at,
            metrics={BEST_SCORE: best, CANDIDATE_SCORE: found},
            step=step,
            candidates=len(scores),
            metric_calls=state.total_num_evals,
            files=existing_files(self._stop_when.files, self._s3_client_factory),
        )
        self._stop_reason = self._stop_when.reason(history)
        tries_allowed = 1 if self._stop_reason else _TRIES_FOR_A_FIRST_REFLECTION
        if not progress.reflections_done and progress.reflections_tried >= tries_allowed:
            raise ReflectionFailedError(
                f"Reflection never succeeded in {progress.reflections_tried} tries, so no prompt was improved. "
                f"The last one failed because {self._reflection_error}"
            )
        self._generation += self._stop_reason is None
        return self._stop_reason is not None

    def _save(self, state: Any) -> None:
        if self._store:
            state.adapter_state = dict(self.get_adapter_state())
            use_cloudpickle = self._problem.options.get("use_cloudpickle", False)
            state.save(str(self._state_file.parent), use_cloudpickle=use_cloudpickle)
            self._store.save(self._progress, self._state_file.read_bytes())

    def _check_interrupt(self) -> None:
        if self._interrupted.is_set():
            raise SearchInterruptedError

    def _reflect(self, asked: Any) -> str:
        # Feedback often quotes an error. A secret in it could end up in the next prompt.
        asked = self._redact(asked) if isinstance(asked, str) else asked
        answer = self._problem.reflect(asked) if self._problem.reflect else None
        if not isinstance(answer, str) or not answer.strip("` \n"):
            raise ReflectionFailedError("The reflection model's reply was empty.")
        return answer

    def _without_secrets(self, result: Any) -> Any:
        """GEPA saves outputs in its state, and an adapter may put an error there. The adapter gets them back whole."""

        def has_secret(output: object) -> bool:
            try:
                text: str = cloudpickle.dumps(output).decode(errors="replace")
            except Exception:  # GEPA cannot save it either.
                return False
            return self._redact(text) != text

        hidden = copy(result)
        hidden.outputs = ["***" if has_secret(output) else output for output in result.outputs]
        hidden.with_secrets = result
        return hidden

    def _noting_errors(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Exception as error:
                self._reflection_error = f"of {type(error).__name__}: {error}"
                raise

        return call

    # What GEPA calls

    def evaluate(self, batch: list[Any], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        self._check_interrupt()
        if self._resuming:
            # GEPA scores the starting prompts before it loads a saved state, and then drops those scores. Playing
            # those episodes would be wasted, so it gets zeros.
            self._resuming = False
            return EvaluationBatch(outputs=[None] * len(batch), scores=[0.0] * len(batch))
        result = self._problem.adapter.evaluate(list(batch), candidate, capture_traces=capture_traces)
        self._problem.check_scores(result.scores, len(batch))
        result.scores = [float(score) for score in result.scores]
        marked = batch if isinstance(batch, _Batch) else _Batch()
        self._latest_tags = {
            "generation": str(self._generation),
            "phase": marked.phase,
            "candidate": digest(candidate)[:12],
            "batch": f"{marked.phase}-{digest(marked.ids)[:12]}",
        }
        if self._tracker and batch:
            self._tracker.log_evaluation(
                self._latest_tags, {"score": statistics.fmean(result.scores), "examples": len(batch)}
            )
        return self._without_secrets(result) if self._store else result

    def make_reflective_dataset(self, candidate: dict[str, str], result: Any, components: list[str]) -> Any:
        arguments = candidate, getattr(result, "with_secrets", result), components
        self._progress.reflections_tried += 1
        return self._noting_errors(self._problem.adapter.make_reflective_dataset)(*arguments)

    def get_adapter_state(self) -> Mapping[str, Any]:
        return getattr(self._problem.adapter, "get_adapter_state", dict)()

    def set_adapter_state(self, state: dict[str, Any]) -> None:
        if hasattr(self._problem.adapter, "set_adapter_state"):
            self._problem.adapter.set_adapter_state(state)

    def on_evaluation_skipped(self, event: Mapping[str, Any]) -> None:
        if event["reason"] == "no_trajectories":
            self._progress.reflections_tried += 1
            self._reflection_error = "the adapter's evaluate returned no trajectories to reflect on."

    def on_proposal_end(self, event: Mapping[str, Any]) -> None:
        self._progress.reflections_done += 1
        if self._tracker:
            rewritten = {"prompts_rewritten": len(event["new_instructions"])}
            self._tracker.log_evaluation(self._latest_tags | {"phase": "reflection"}, rewritten)

    def log(self, message: str) -> None:
        log.info("%s", message)
