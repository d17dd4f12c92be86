"""Finds answers that the data's own columns mark as bad. A trainer ignores those columns."""

from airflow_agentrft.datasets.schema import Doubt, Row

_YES_OR_NO = ("label", "kto_tag", "thumbs_up", "correct", "is_correct")
_VERDICTS = ("label", "feedback", "rating", "vote")
_BAD_WORDS = ("bad", "rejected", "down", "thumbs_down", "thumbs down", "dislike")
_SCORE_PAIRS = {"score_chosen": "score_rejected", "chosen_score": "rejected_score", "chosen_rating": "rejected_rating"}
FIELDS = frozenset({*_YES_OR_NO, *_VERDICTS, *_SCORE_PAIRS})


def answer_doubts(row: Row, answer: str) -> list[Doubt]:
    said = answer.strip().rstrip(".").lower()
    for name in row:
        word = str(row[name]).strip().lower() if name in FIELDS else None
        bad = (name in _YES_OR_NO and word == "false") or (name in _VERDICTS and word in _BAD_WORDS)
        # In data that teaches a classifier, the label is the answer.
        if bad and said not in (word, "no"):
            return [Doubt(name, f"is {word}, but the model would learn that answer", unfit=True)]
    return []


def pair_doubts(row: Row) -> list[Doubt]:
    for chosen, rejected in _SCORE_PAIRS.items():
        try:
            if float(row[chosen]) < float(row[rejected]):
                return [Doubt(chosen, f"is below {rejected!r}, so the model would learn the worse answer", unfit=True)]
        except (KeyError, TypeError, ValueError, OverflowError):
            continue
    return []
