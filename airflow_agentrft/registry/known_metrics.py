"""Predicts an evaluation's metrics before it runs, to find gate rules that could never pass.

AWS publishes no full list of names, and a scorer may report a metric for only a few rows. So a name that is not known
counts as a mistake only if it is a misspelling of a known one.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

from airflow_agentrft.registry.rules import Rules

#: The XCom of `RegisterEvaluatorOperator` that names the metrics which its reward gave on the sample rows.
TRIED_METRICS_KEY = "agentrft_metrics"

_TEXT_SHARES = ("em", "qem", "f1", "f1_score_quasi", "rouge1", "rouge2", "rougeL")
_BY_ACCURACY = ("mmlu", "mmlu_pro", "bbh", "gpqa")
_REWARDS = [f"{each}{over}" for each in ("mean", "std", "min", "max") for over in ("", "_within_groups")]


@dataclass(frozen=True)
class KnownMetrics:
    names: Collection[str] = ()
    #: Matches the names whose scores lie between 0 and 1.
    shares: str = ""
    #: Matches every name that there can be, but for `names`. None if there is no telling.
    others: str | None = None
    #: Those of `names` whose case is not known.
    any_case: Collection[str] = ()

    @classmethod
    def of_benchmark(cls, benchmark: str) -> KnownMetrics:
        if benchmark in _BY_ACCURACY:
            return cls(["accuracy", f"{benchmark}_accuracy"], f"({benchmark}_)?accuracy")
        return cls(["math_exact_match"], "math_exact_match") if benchmark == "math" else cls()

    @classmethod
    def of_scorer(cls, own: Collection[str]) -> KnownMetrics:
        """:param own: Those that the scorer is known to report. It may give one of AWS's names to another scale."""
        return cls([*own, *_TEXT_SHARES, "bleu"], "|".join(name for name in _TEXT_SHARES if name not in own))

    @classmethod
    def of_judge(cls, builtin: Collection[str], custom: Collection[str] | None) -> KnownMetrics:
        """`builtin` may be written in any case. `custom` is None if the file that names them cannot be read yet."""
        return cls([*builtin, *(custom or ())], others=None if custom is None else ".+_stderr", any_case=builtin)

    @classmethod
    def of_agent(cls) -> KnownMetrics:
        names = [f"eval/reward/{name}" for name in (*_REWARDS, "zero_frac", "pass_at_1")]
        return cls([*names, "eval/turns/mean"], r"eval/reward/(zero_frac|pass_(at|power)_\d+)", "eval/.+")

    def problems(self, rules: Rules, evaluation: str, *, has_baseline: bool) -> Iterator[str]:
        for metric in map(str, dict.fromkeys([*rules.min_gain, *rules.floors, *rules.ceilings])):
            if self._rules_out(metric):
                yield (
                    f"{evaluation} reports no {metric!r}. Its metrics include {', '.join(self.names)}. "
                    "Correct the name in the gate's rules."
                )
            elif self.shares and re.fullmatch(self.shares, metric):
                beyond = {
                    "min_gain": has_baseline and float(rules.min_gain.get(metric, 0)) > 1,
                    "floors": float(rules.floors.get(metric, 0)) > 1,
                    "ceilings": float(rules.ceilings.get(metric, 0)) < 0,
                }
                for argument in (name for name, is_beyond in beyond.items() if is_beyond):
                    yield (
                        f"No model can meet {argument}[{metric!r}] = {getattr(rules, argument)[metric]}, since the "
                        "metric lies between 0 and 1. Write 2% as 0.02."
                    )

    def _rules_out(self, metric: str) -> bool:
        if metric in self.names or metric.lower() in map(str.lower, self.any_case):
            return False
        if self.others and not re.fullmatch(self.others, metric):
            return True
        return any(_is_typo(metric, name) for name in self.names)


def _is_typo(written: str, name: str) -> bool:
    """True for `acuracy` and `Reward`. False for siblings, such as `score_nl` and `score_en`."""
    ours, theirs = (re.split(r"[_/ -]", each.lower()) for each in (written, name))
    return len(ours) == len(theirs) and all(map(_is_same_word, ours, theirs))


def _is_same_word(one: str, other: str) -> bool:
    """The first letter must agree, or `unhelpful` would be a typo of `helpful`."""
    comparable = (one + other).isalpha() and one[:1] == other[:1] and abs(len(one) - len(other)) < 2
    return one == other or (comparable and SequenceMatcher(None, one, other).ratio() > 0.82)
