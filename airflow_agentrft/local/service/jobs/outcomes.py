"""How a test says what its jobs will do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service.http.validation import job_categories

SINGLE_TURN = ("SFT", "DPO", "RLVR", "RLAIF")
JOB_API_KINDS = ("AgentRFT", "AgentRFTEvaluation")
EVALUATIONS = ("Evaluation", "AgentRFTEvaluation")
# The kinds whose work is simulated. Any other category of the Job API is taken as a raw document.
# "Evaluation" is single-turn evaluation; "Training" is an ordinary job on the user's own image.
KINDS = (*SINGLE_TURN, *JOB_API_KINDS, "Evaluation", "Training")

#: Given a dataset's row, returns what a simulated model answers.
Answers = Callable[[dict[str, Any]], str]


def check_kind(kind: str) -> None:
    if kind not in KINDS and kind not in job_categories():
        raise InvalidInputError(f"There is no job kind {kind!r}. Choose one of {', '.join(KINDS)}.")


def check_quality(quality: float | None) -> None:
    if quality is not None and not 0 <= quality <= 1:
        raise InvalidInputError(f"`quality` is {quality}. Give a number from 0 to 1.")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one job does. The default runs the back end to its end.

    :param hold: Keep the job `InProgress` until it is stopped or the test ends it. The test can step it.
    :param failure: Fail with this reason. `Outcome.CAPACITY` and `Outcome.INTERNAL` are failures that deserve a retry.
    :param at_step: With `failure`, how many steps the job takes first.
    :param package: Whether the job leaves an output package. By default a completed job does, and a stopped or
        failed AgentRFT job does if it has a checkpoint.
    :param steps: The number of steps. By default the longest curve, or what the data and hyperparameters give.
    :param metrics: A curve for each metric, one value a step. None logs nothing; the last value repeats.
    :param scores: An evaluation's scores, which every row then gets. With a `_stderr` among them, the job leaves no
        rows. An empty mapping reports no scores.
    :param quality: From 0 to 1, how well the trained model will score in later evaluations. It does not change the
        training curve, so use `metrics` to rank a sweep by a training metric.
    :param answers: A function from a row to the model's answer, which a deployed reward then scores. The job's package
        answers in the same way. By default a model of quality 0.6 gives the ground truth for 60% of the rows.
    :param step_seconds: The length of a step, in place of the service's. With this, a held job steps by itself.
    :param stop_seconds: How long `Stopping` lasts. With `math.inf`, until `finish_stopping()`.
    :param checkpoints: Whether an AgentRFT job saves checkpoints.
    :param report_checkpoints: Whether `DescribeJob` names them.
    :param omit: Fields to leave out of replies about the job, such as `ProgressInfo`; AWS may omit any optional one.
    """

    # Guess: the wording is that of ordinary training jobs.
    CAPACITY: ClassVar[str] = "CapacityError: Unable to provision requested ML compute capacity. Please retry."
    INTERNAL: ClassVar[str] = "InternalServerError: We encountered an internal error. Please try again."

    hold: bool = False
    failure: str | None = None
    at_step: int = 0
    package: bool | None = None
    steps: int | None = None
    metrics: Mapping[str, Sequence[float | None]] = field(default_factory=dict)
    scores: Mapping[str, float] | None = None
    quality: float | None = None
    answers: Answers | None = None
    step_seconds: float | None = None
    stop_seconds: float | None = None
    checkpoints: bool = True
    report_checkpoints: bool = True
    omit: Collection[str] = ()

    def __post_init__(self) -> None:
        check_quality(self.quality)
        if self.hold and self.failure is not None:
            raise InvalidInputError("A held job does not fail by itself. Drop `failure` and call `job.fail(reason)`.")
        if empty := [name for name, curve in self.metrics.items() if not curve]:
            raise InvalidInputError(f"The curve for {empty[0]!r} is empty. Give it a value, or [None] to log nothing.")
        if isinstance(self.omit, str):
            raise InvalidInputError(f"`omit` takes a list of fields. Write omit=[{self.omit!r}].")
        if self.steps is not None and self.steps < 1:
            raise InvalidInputError(f"`steps` is {self.steps}. A job takes at least one step.")

    @property
    def scripted_steps(self) -> int | None:
        return self.steps or max(map(len, self.metrics.values()), default=None)

    def trim(self, reply: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in reply.items() if name not in self.omit} if self.omit else reply

    def shape(self, measured: Mapping[str, float], step: int) -> dict[str, float]:
        """Lay the scripted curves over what a step measured."""
        scripted = {name: curve[min(step, len(curve)) - 1] for name, curve in self.metrics.items()}
        return {name: value for name, value in {**measured, **scripted}.items() if value is not None}
