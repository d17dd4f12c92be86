"""A task retries after one of these errors only if its description says so."""

from collections.abc import Iterable


class AgentRFTError(Exception):
    """The base of all the provider's errors. ``retryable`` says whether another try could end differently."""

    retryable = True


class InvalidInputError(AgentRFTError, ValueError):
    """The arguments or the data cannot work. ``problems`` lists every mistake that was found."""

    retryable = False

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = [problems] if isinstance(problems, str) else list(problems)
        listed = f"{len(self.problems)} problems:\n" + "\n".join(f"- {problem}" for problem in self.problems)
        super().__init__(self.problems[0] if len(self.problems) == 1 else listed)


class MissingExtraError(AgentRFTError, ImportError):
    """An optional dependency is not installed."""

    retryable = False

    @classmethod
    def of(cls, extra: str, purpose: str) -> "MissingExtraError":
        return cls(f"{purpose} needs the '{extra}' extra. Install airflow-agentrft[{extra}].")


class ConnectionMissingError(AgentRFTError):
    """An Airflow connection was not found. The task retries, because the secrets backend may be down."""


class JobNotFoundError(AgentRFTError):
    """SageMaker has no such job."""

    retryable = False


class RequestRefusedError(AgentRFTError):
    """SageMaker refused to create the job."""

    retryable = False


class JobFailedError(AgentRFTError):
    """The job failed, or completed without making a model."""

    retryable = False


class JobInfrastructureError(JobFailedError):
    """The job failed for lack of capacity, or from an error inside AWS. The task retries with a new job."""

    retryable = True


class JobStoppedError(AgentRFTError):
    """The job was stopped, and left no model that the task can return."""

    retryable = False


class JobTimeoutError(AgentRFTError):
    """The hook's ``timeout`` passed, and the job is still running. The task retries."""


class LostContactError(AgentRFTError):
    """The job's status could not be read, so it may still be running. The task retries, and adopts it."""


class QuotaTimeoutError(AgentRFTError):
    """No slot in the job quota became free within ``quota_timeout``. The task retries."""


class NoQuotaError(AgentRFTError):
    """The account's job quota is too small for this job, even with no other job running."""

    retryable = False


class CostCapError(AgentRFTError):
    """No job was created, because it does not fit ``max_cost`` or ``max_run_cost``, or has no known price."""

    retryable = False


class CostCapBusyError(CostCapError):
    """Running jobs have reserved the run's budget, or AWS's price list is unreachable. The task retries."""

    retryable = True


class MissingScoresError(AgentRFTError):
    """The evaluation completed, but its scores were not found. The task retries, and reads them again."""


class QualityGateError(AgentRFTError):
    """A gate that is set to fail rejected the model, or a promotion found that its verdict is out of date."""

    retryable = False


class DeploymentError(AgentRFTError):
    """A deployment failed for a reason that may be temporary, such as a lack of GPUs. The task retries."""


class DeploymentFailedError(DeploymentError):
    """AWS refused the deployment or rolled it back, or a later run took over the endpoint."""

    retryable = False


class SmokeTestError(DeploymentFailedError):
    """The model answered, but failed its smoke test."""


class NoAnswerError(AgentRFTError):
    """A deployed model returned an error, or something other than a chat completion. The task retries."""
