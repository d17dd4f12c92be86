"""Distinguishes a clear from a retry. Airflow gives a task no flag for it, only counters."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TryCounters:
    try_number: int
    #: A clear sets `max_tries` to the last try's number plus `retries`. A retry leaves it alone.
    max_tries: int
    retries: int
    #: How often any task of the run has been cleared.
    run_clears: int
    #: Airflow 3.4's region of the task instance, and "" outside any. Releases before 0.3 did not record it.
    region: str | None = None

    def follows_a_clear(self, earlier: TryCounters) -> bool:
        if self.max_tries != earlier.max_tries:
            return True
        if self.run_clears == earlier.run_clears:
            return False
        # Airflow 3.4 may replace a cleared task instance with one in a new region, whose counters start over.
        if earlier.region is not None and self.region != earlier.region:
            return True
        # If `retries` was lowered first, a clear can arrive at the same max_tries. Then max_tries, less the new
        # retries, is the number of a try that has run since `earlier`.
        cleared_after = self.max_tries - self.retries
        return earlier.try_number <= cleared_after < self.try_number
