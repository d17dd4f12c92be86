"""Puts what a preparation found into errors, which stop it, and warnings."""

import math

from airflow_agentrft.datasets.findings import count, losses, some, too_long
from airflow_agentrft.datasets.prepare.feedback import DOWN, NO_VOTE, UP
from airflow_agentrft.datasets.prepare.options import Options
from airflow_agentrft.datasets.prepare.report import PreparationReport
from airflow_agentrft.datasets.prepare.sorter import Sorter
from airflow_agentrft.datasets.prepare.splits import MAX_WINDOWS
from airflow_agentrft.datasets.rules.forms import mixed_forms_warning, mixes_families, needs_one_form

#: The shortest sequence length in the hub documents that are on record.
USUAL_SEQUENCE_TOKENS = 4096
_SHOWN = 10


def reading_errors(sorter: Sorter, options: Options) -> list[str]:
    """Those that are known before the rows are compared with each other."""
    # Nobody knows how many rows a damaged file holds, so `max_bad_share` does not apply to it.
    errors = list(sorter.unreadable.values())[:_SHOWN]
    if hidden := len(sorter.unreadable) - len(errors):
        errors.append(f"And {count(hidden, 'more file')} that cannot be read.")
    if sorter.rows and (unseen := set(options.columns.values()) - sorter.seen_columns):
        errors.append(
            f"columns: no row has {some(sorted(unseen))}. Put your own column second, as in {{'prompt': 'Ticket'}}."
        )
    if sorter.unclear_vote:
        errors.append(
            f"pairs_from: {options.pairs_from!r} holds {some([sorter.unclear_vote])}, which is neither a good nor "
            "a bad vote. Turn it into true or false with a transform."
        )
    if (bad_rows := sorter.dropped["bad"]) and bad_rows / sorter.rows > options.max_bad_share:
        found = f"{bad_rows:,} of {'the first ' if sorter.gave_up else ''}{count(sorter.rows, 'row')}"
        errors.append(
            f"{found} ({100 * bad_rows / sorter.rows:.3g}%) cannot be used, and max_bad_share is "
            f"{options.max_bad_share:g}. Fix them, leave them out with a transform, or raise max_bad_share."
        )
        errors += sorter.faults.messages()
    return errors


def whole_errors(report: PreparationReport, sorter: Sorter, options: Options) -> list[str]:
    """Those of the finished splits."""
    if not report.rows_in:
        return [f"There are no rows in {some(options.sources)}."]
    if not report.rows_out and not options.may_be_empty:
        unpaired = [_unpaired(sorter, options)] if sorter.unpaired else []
        return ["No row is left: each one is bad, or was dropped.", *unpaired, *sorter.faults.messages()]
    if options.split_by and sorter.rows_judged and not sorter.rows_with_split_by:
        return [f"split_by: no row has {options.split_by!r}. A dot reaches into an object: 'metadata.user'."]
    if mixes_families(sorter.forms, options.schema):
        return ["Some rows are in Nova's form and some are not. Name the model, so that they can be converted."]
    advice = "Use another destination to start afresh" if sorter.kept_in_train else "Add rows, or raise its share"
    return [
        f"The split {name!r} gets none of the {count(report.rows_out, 'row')}, because {_why_uneven(sorter, options)}. "
        f"{advice}."
        for name, split in report.splits.items()
        if not split.rows_out and not options.may_be_empty
    ]


def warnings(report: PreparationReport, sorter: Sorter, options: Options, sequence_tokens: int | None) -> list[str]:
    found = [] if needs_one_form(sorter.forms, options.schema) else mixed_forms_warning("The data", sorter.forms)
    found += [f"Left out: {fault}" for fault in sorter.faults.messages()]
    found += sorter.doubts.messages() + losses(sorter.lost)
    # Most calls in a log have no vote, so those alone are no cause for a warning.
    if sorter.unpaired[UP] or sorter.unpaired[DOWN] or (sorter.unpaired and not report.rows_out):
        found.append(_unpaired(sorter, options))
    if options.split_by and (others := sorter.rows_judged - sorter.rows_with_split_by):
        found.append(
            f"{options.split_by!r} is missing from {count(others, 'row')}. Such rows are split by their question."
        )
    if sorter.stray_votes:
        found.append(f"Ignored {count(sorter.stray_votes, 'vote')} whose id matches no row.")
    if sorter.chats_cut:
        found.append(
            f"{count(sorter.chats_cut, 'chat')} of over {MAX_WINDOWS:,} overlapping rows had to be cut, so a few "
            "turns at the cuts are in two splits. Set split_by to choose which rows stay together."
        )
    usual = f"{USUAL_SEQUENCE_TOKENS:,} tokens, a common recipe's limit"
    limit = f"the recipe's {sequence_tokens:,} tokens" if sequence_tokens else usual
    for name, split in report.splits.items():
        if split.too_long:
            found.append(too_long(f"The split {name!r}", split.too_long, limit))
        if split.asked_in_train:
            found.append(
                f"In {split.asked_in_train:,} of the {count(split.rows_out, 'row')} of {name!r}, the question is also "
                f"in 'train', with another {options.split_by!r} and another answer. A gate's min_gain ignores those "
                "rows. Without split_by, each question stays in one split."
            )
        if _is_far_from_its_share(split.rows_out, report.rows_out, share := options.shares[name]):
            found.append(
                f"The split {name!r} has {split.rows_out / report.rows_out:.1%} of the rows, not {share:.1%}, "
                f"because {_why_uneven(sorter, options)}."
            )
    return found


def _is_far_from_its_share(rows: int, total: int, share: float) -> bool:
    """Whether the split's size is off by more than five standard deviations, and by more than a quarter."""
    gap = abs(rows - total * share)
    return gap > 5 * math.sqrt(total * share * (1 - share)) and gap > total * min(share, 1 - share) / 4


def _why_uneven(sorter: Sorter, options: Options) -> str:
    if sorter.kept_in_train:
        return f"{sorter.kept_in_train:,} rows stay in train, where an earlier preparation put them or rows like them"
    if options.split_by:
        return f"rows with the same {options.split_by!r} stay together"
    return "many rows open with the same question and stay together"


def _unpaired(sorter: Sorter, options: Options) -> str:
    unpaired = sorter.unpaired
    return (
        f"No partner was found for {count(unpaired[UP], 'good answer')}, {count(unpaired[DOWN], 'bad answer')} and "
        f"{count(unpaired[NO_VOTE], 'row')} with no {options.pairs_from!r}. A pair needs a good and a bad answer to "
        "the very same prompt."
    )
