"""What a preparation read, dropped and wrote."""

from dataclasses import asdict, dataclass, field

from airflow_agentrft.datasets.findings import count
from airflow_agentrft.formats import Json, Stored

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
    #: Rows that are "duplicates", are "bad", or were "filtered" by the transform.
    dropped: dict[str, int] = field(default_factory=dict)
    bad_reasons: dict[str, int] = field(default_factory=dict)
    converted: dict[str, int] = field(default_factory=dict)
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
        lines += [f"Converted {count(rows, 'row')} from {what}." for what, rows in self.converted.items()]
        if self.errors:
            return lines
        for name, split in self.splits.items():
            lengths = ", ".join(f"{word} {tokens:,}" for word, tokens in split.lengths.items())
            lines.append(f"{name}: {count(split.rows_out, 'row')}, about {split.estimated_tokens:,} tokens ({lengths})")
        return lines

    def to_json(self) -> Json:
        return {"version": self.stored_version, "ok": not self.errors, **asdict(self)}
