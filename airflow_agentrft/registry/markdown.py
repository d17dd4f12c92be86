"""Scores as Markdown. Names come from users and from jobs, so none of them may act as markup."""

import re
from collections.abc import Sequence

from airflow_agentrft.registry.packages import short_model
from airflow_agentrft.registry.verdict import Row

# An underscore inside a word is no markup, and most metric names have one.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])")


def escaped(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(text).split()))


def short_name(model: str) -> str:
    return escaped(short_model(model))


def score_table(rows: Sequence[Row], baseline: str = "Baseline", candidate: str = "Candidate") -> str:
    """The headings must be Markdown already."""
    lines = [["Metric", baseline, candidate, "Gain", "Rule", "Result"], ["---", "--:", "--:", "--:", "---", "---"]]
    lines += [[escaped(cell) for cell in row.cells()] for row in rows]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join([table, *(f"Rows for {escaped(row.metric)}: {row.counts}." for row in rows if row.counts)])


def quoted(text: str, length: int = 200) -> str:
    """A model's or a user's text, shortened in the middle. In a code span even a bare URL stays text."""
    text = " ".join(text.split()) or "(empty)"
    if len(text) > length:
        text = f"{text[: length // 2]} … {text[-length // 2 :]}"
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"
