"""Finds answers that the data's own columns mark as bad. A trainer ignores those columns."""

from airflow_agentrft.datasets.read.spelling import plain_name
from airflow_agentrft.datasets.schema import Doubt, Row

_YES_OR_NO = ("label", "kto_tag", "thumbs_up", "correct", "is_correct")
_VERDICTS = ("label", "feedback", "rating", "vote")
_BAD_WORDS = ("bad", "rejected", "down", "thumbs_down", "thumbs down", "dislike")
#: In a `label` or a `rating`, these may be a class or a number of stars.
_BAD_VOTES = ("false", "0", "-1", "0.0", "-1.0", "no", "negative", "thumbs-down", "thumbsdown", "👎")
_THUMBS_UP = ("thumbs_up", "thumbs up", "thumbs-up", "thumbsup", "👍")
_GOOD_WORDS = ("true", "good", "up", "like", "1", "+1", "1.0", "yes", "positive", *_THUMBS_UP)
SURELY_VOTES = frozenset({"feedback", "vote", "thumbs_up"})
_SCORE_PAIRS = {"score_chosen": "score_rejected", "chosen_score": "rejected_score", "chosen_rating": "rejected_rating"}
VOTES = frozenset({*_YES_OR_NO, *_VERDICTS})
#: By these a vote names its row. A vote may have an `id` of its own, so that comes last.
IDS = ("message_id", "messageId", "response_id", "responseId", "request_id", "requestId", "trace_id", "traceId", "id")
FIELDS = VOTES.union(_SCORE_PAIRS)


def respelt(names: tuple[str, ...]) -> dict[str, str]:
    """The usual spelling of a vote's column, and of the ids beside it, as in a spreadsheet's "Vote" and "ID"."""
    renames = {name: plain for name in names if (plain := plain_name(name)) not in names and name not in IDS}
    if SURELY_VOTES.isdisjoint(renames.values()) or len(set(renames.values())) < len(renames):
        return {}
    return {name: plain for name, plain in renames.items() if plain in SURELY_VOTES or plain in IDS}


def is_voted_up(row: Row) -> bool:
    return not VOTES.isdisjoint(row) and any(
        str(row[name]).strip().lower() in _GOOD_WORDS for name in VOTES.intersection(row)
    )


def answer_doubts(row: Row, answer: str) -> list[Doubt]:
    said = answer.strip().rstrip(".").lower()
    for name in row:
        word = str(row[name]).strip().lower() if name in FIELDS else None
        bad = (name in _YES_OR_NO and word == "false") or (name in _VERDICTS and word in _BAD_WORDS)
        bad = bad or (name in SURELY_VOTES and word in _BAD_VOTES)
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
