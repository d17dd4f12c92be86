"""What a preparation read, dropped and wrote."""

from dataclasses import asdict, dataclass, field

from airflow_agentrft.datasets.findings import count
from airflow_agentrft.datasets.schema import LEFT_OUT
from airflow_agentrft.formats import Json, Stored

#: Each completes "3 rows ...".
DROPPED = LEFT_OUT | {
    "excluded": "with a question that is also in `exclude`",
    "edited": "that a later row with the same id replaces",
    "voted_down": "whose answer is voted down, in this row or in another copy",
    "continued": "that a longer call of the same chat repeats",
    "unpaired": "that found no partner for a pair",
    "in_train": "from the test data, because `train` has the same chat with another system prompt",
    "votes": "with only a vote on another row",
}
NO_FILES = "There are no files for these days, so there is nothing to prepare."


@dataclass
class SplitReport:
    rows_in: int
    duplicates: int
    rows_out: int
    estimated_tokens: int
    #: The "median", "p95" and "max" of the rows' lengths in estimated tokens. Empty if there are no rows.
    lengths: dict[str, int]
    too_long: int
    #: With `split_by`, the rows whose question `train` also has, with another answer.
    asked_in_train: int = 0
    #: None until it is published.
    uri: str | None = None


@dataclass
class PreparationReport(Stored):
    stored_name = "preparation report"

    technique: str
    #: Whether every row was read. If not, the counts are lower bounds.
    complete: bool = False
    #: Whether the days that `sources` and `since` cover have no files. That is no error, but nothing is written.
    no_files: bool = False
    files: int = 0
    rows_in: int = 0
    rows_out: int = 0
    #: Always has "duplicates", "bad" and "filtered", and any other key of `DROPPED` that has rows.
    dropped: dict[str, int] = field(default_factory=dict)
    bad_reasons: dict[str, int] = field(default_factory=dict)
    converted: dict[str, int] = field(default_factory=dict)
    #: For each part that rows lost when they were converted, how many rows lost it.
    lost: dict[str, int] = field(default_factory=dict)
    splits: dict[str, SplitReport] = field(default_factory=dict)
    #: Equal for two preparations that put the same rows in each split, in whatever order.
    rows_digest: str | None = None
    manifest_uri: str | None = None
    bad_rows_uri: str | None = None
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def summary(self) -> list[str]:
        """The counts as lines, without the errors and warnings."""
        if self.no_files:
            return [NO_FILES]
        if not self.rows_in:
            return []
        read = f"Read {'' if self.complete else 'at least '}{count(self.rows_in, 'row')} in {count(self.files, 'file')}"
        dropped = f"{count(self.dropped['duplicates'], 'duplicate')}, {self.dropped['bad']:,} bad"
        dropped += f", {self.dropped['filtered']:,} filtered" if self.dropped["filtered"] else ""
        lines = [f"{read} and kept {self.rows_out:,}. Dropped: {dropped}."]
        others = [reason for reason in DROPPED if reason != "filtered" and self.dropped.get(reason)]
        lines += [f"Also dropped {count(self.dropped[reason], 'row')} {DROPPED[reason]}." for reason in others]
        lines += [f"Converted {count(rows, 'row')} from {what}." for what, rows in self.converted.items()]
        if self.errors:
            return lines
        for name, split in self.splits.items():
            lengths = ", ".join(f"{word} {tokens:,}" for word, tokens in split.lengths.items())
            lines.append(f"{name}: {count(split.rows_out, 'row')}, about {split.estimated_tokens:,} tokens ({lengths})")
        return lines

    def to_json(self) -> Json:
        return {"version": self.stored_version, "ok": not self.errors, **asdict(self)}
