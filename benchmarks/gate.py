"""How often the gate passes simulated models, and how long it takes on 100,000 rows.

python -m benchmarks.gate [--trials N]
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from airflow_agentrft.jobs.results.rows import ScoredRow, read_rows, write_rows
from airflow_agentrft.registry.pairs import PairedRows
from airflow_agentrft.registry.rules import Rules

#: Gives the baseline's and the candidate's score on each row.
Scenario = Callable[[np.random.Generator, int], tuple[Any, Any]]

METRIC = "reward"
RULES = Rules(min_gain={METRIC: 0})
SIZES = (10, 30, 100, 300, 1000, 5000)


def zero_or_one(rng: np.random.Generator, rows: int, fixes: float = 0.1, breaks: float = 0.1) -> tuple[Any, Any]:
    """The baseline gets 70% right. The candidate fixes and breaks these shares of all rows."""
    draw = rng.random(rows)
    before = draw < 0.7
    return before * 1.0, (before & (draw >= breaks) | (draw >= 1 - fixes)) * 1.0


def continuous(rng: np.random.Generator, rows: int, gain: float = 0.0) -> tuple[Any, Any]:
    ease = rng.beta(4, 2, rows)
    before, after = np.clip(ease + rng.normal(0, 0.1, (2, rows)) + [[0], [gain]], 0, 1)
    return before, after


def lopsided(rng: np.random.Generator, rows: int) -> tuple[Any, Any]:
    """Equal on average: the candidate gains a little on nine rows in ten, and loses nine times as much on the tenth."""
    return np.full(rows, 0.7), 0.7 + np.where(rng.random(rows) < 0.1, -0.45, 0.05) + rng.normal(0, 0.02, rows)


def clustered(rng: np.random.Generator, rows: int, turns: int = 5) -> tuple[Any, Any]:
    """Each model has good and bad chats, so the turns of a chat tend to succeed or fail together."""
    skill = rng.beta(0.7, 0.3, (2, rows // turns)).repeat(turns, axis=1)
    before, after = (rng.random(skill.shape) < skill) * 1.0
    return before, after


def scored(scores: Iterable[float | None], turns: int = 1, slices: int = 1, text: str = "") -> list[ScoredRow]:
    return [
        ScoredRow(
            id=str(row),
            cluster=str(row // turns),
            messages=[{"role": "user", "content": text}],
            answer=text,
            scores={METRIC: score},
            fields={"topic": f"t{row % slices}"},
        )
        for row, score in enumerate(scores)
    ]


def share_passing(
    scenario: Scenario, rows: int, trials: int, rules: Rules = RULES, turns: int = 1, slices: int = 1
) -> float:
    """A trial passes if any of its `rules.tries` candidates does."""
    rng, layout = np.random.default_rng(rows), scored([0.0] * rows, turns, slices)
    # Only the scores differ between trials, so the rows are paired once.
    paired = PairedRows(layout, layout)

    def passes() -> bool:
        before, after = scenario(rng, rows)
        pairs = paired.with_scores(METRIC, before, after, lower_is_better=False)
        return rules.judge({METRIC: after.mean()}, {METRIC: before.mean()}, {METRIC: pairs}).passed

    return sum(any(passes() for _ in range(rules.tries)) for _ in range(trials)) / trials


def seconds_to_compare(rows: int) -> float:
    """CPU time to read two files with 1 KB of text in each row, pair them, and judge them with 20 slices."""
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in ("before.jsonl", "after.jsonl")]
        for file, scores in zip(files, continuous(np.random.default_rng(0), rows), strict=True):
            write_rows(scored(scores.tolist(), slices=20, text="word " * 100), file, None)
        start = time.process_time()
        pairs = PairedRows(*(read_rows(file, None) for file in files)).on(METRIC)
        replace(RULES, slices=["topic"]).judge({METRIC: 0}, {METRIC: 0}, {METRIC: pairs})
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    print(f"100,000 rows: {seconds_to_compare(100_000):.1f} s of CPU time, with the import of SciPy\n")
    better = partial(zero_or_one, breaks=0.05)
    lines: dict[str, tuple[Scenario, dict[str, Any]]] = {
        "No better, 0/1 scores": (zero_or_one, {}),
        "No better, continuous scores": (continuous, {}),
        "No better, chats of five turns": (clustered, {"turns": 5}),
        "No better, any of five tries": (zero_or_one, {"rules": replace(RULES, tries=5)}),
        "No better, rare large losses": (lopsided, {}),
        "0.05 worse, with a margin of 0.05": (
            partial(zero_or_one, fixes=0, breaks=0.05),
            {"rules": Rules(min_gain={METRIC: -0.05})},
        ),
        "Fixes 10% and breaks 5%": (better, {}),
        "The same, with 20 slices": (better, {"rules": replace(RULES, slices=["topic"]), "slices": 20}),
    }
    print(f"| Candidate | {' | '.join(f'{rows:,}' for rows in SIZES)} |\n|---|{'--:|' * len(SIZES)}")
    for name, (scenario, options) in lines.items():
        shares = (share_passing(scenario, rows, trials, **options) for rows in SIZES)
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
