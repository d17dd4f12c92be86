"""Retries a call while its errors are transient."""

from collections.abc import Callable
from typing import TypeVar

from airflow_agentrft.aws.errors import is_transient

T = TypeVar("T")


def retry_transient(
    call: Callable[[], T], seconds: float, *, when: Callable[[BaseException], bool] = is_transient
) -> T:
    """Repeat `call` for about `seconds` while its errors pass `when`. Jitter spreads tasks that failed together."""
    from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

    return Retrying(
        retry=retry_if_exception(when),
        stop=stop_after_delay(seconds),
        wait=wait_random_exponential(multiplier=1, max=min(10, seconds)),
        reraise=True,
    )(call)
