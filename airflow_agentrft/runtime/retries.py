"""Tells Airflow which of our errors a retry cannot mend."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from airflow.sdk.exceptions import AirflowFailException

from airflow_agentrft.errors import AgentRFTError


@cache
def _final(kind: type[AgentRFTError]) -> type[AgentRFTError]:
    # Airflow skips retries only for its own class, and callbacks should still see ours.
    return type(kind.__name__, (kind, AirflowFailException), {"__module__": kind.__module__})


@contextmanager
def no_pointless_retries(*also: type[AgentRFTError]) -> Iterator[None]:
    """Fail the task at once on an error that is not retryable, or is one of `also`. Works as a decorator too."""
    try:
        yield
    except AgentRFTError as error:
        if (error.retryable and not isinstance(error, also)) or isinstance(error, AirflowFailException):
            raise
        kind = _final(type(error))  # type: ignore[arg-type]
        final = kind.__new__(kind)
        final.args = error.args
        vars(final).update(vars(error))
        if isinstance(final, ImportError):
            final.msg = str(error)
        raise final.with_traceback(error.__traceback__) from error.__cause__
