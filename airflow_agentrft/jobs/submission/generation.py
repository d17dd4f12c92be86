"""Tells a clear from a retry. Airflow gives a task no flag for it, only counters."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TryCounters:
    try_number: int
    #: A clear sets it to the last try's number plus `retries`. A retry leaves it alone.
    max_tries: int
    retries: int
    #: How often any task of the run has been cleared.
    run_clears: int

    def follows_a_clear(self, earlier: TryCounters) -> bool:
        if self.max_tries != earlier.max_tries:
            return True
        # If `retries` was lowered first, a clear can arrive at the same max_tries. The run's counter has then moved,
        # and max_tries, less the new retries, is the number of a try that has run since `earlier`.
        cleared_after = self.max_tries - self.retries
        return self.run_clears != earlier.run_clears and earlier.try_number <= cleared_after < self.try_number


def generation_now(now: TryCounters, recorded: int, recorded_at: TryCounters | None) -> int:
    """A number that changes when the task is cleared. Release 0.1 recorded max_tries as such, and no counters."""
    if recorded_at is None:
        return now.max_tries
    return max(recorded + 1, now.max_tries) if now.follows_a_clear(recorded_at) else recorded
