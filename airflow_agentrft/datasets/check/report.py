"""What a check found."""

from dataclasses import asdict, dataclass, field

from airflow_agentrft.datasets.findings import count
from airflow_agentrft.formats import Json, Stored


@dataclass
class Report(Stored):
    """The verdict on a dataset and its validation set. The data is fit to train on when `errors` is empty."""

    stored_name = "dataset report"

    source: str
    technique: str
    usable_uri: str
    """What to train on: the source, or its clean copy."""
    usable_validation_uri: str | None = None
    complete: bool = False
    """Whether every training row was read. If not, the counts are lower bounds."""
    files: int = 0
    rows: int = 0
    bad_rows: int = 0
    duplicates: int = 0
    validation_rows: int = 0
    overlap: int = 0
    """Distinct validation rows whose prompt is in the training data too."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unfit_rows: int = 0
    """Training rows that the job would accept, and learn the wrong thing from."""
    estimated_tokens: int | None = None
    """In all training rows, by a rule of thumb. None unless every row was read."""
    left_out: dict[str, int] = field(default_factory=dict)
    """Rows that the clean copy leaves out, by reason. They are not among `rows`."""
    lost: dict[str, int] = field(default_factory=dict)
    """For each part that the clean copy's rows lose, how many rows lose it."""
    most_tokens: int | None = None
    """The most tokens that the training rows' text can have. Cost caps use it. None unless every row was read."""
    longest_row_bytes: int | None = None
    media_rows: int = 0
    """Training rows with a picture, a video or a document, whose tokens the counts above leave out."""

    def summary(self) -> str:
        """The counts on one line, without the errors and warnings."""
        if not self.complete and not self.rows:
            return f"{self.source}: no rows were read"
        parts = [f"{'' if self.complete else 'at least '}{count(self.rows, f'{self.technique} row')}"]
        parts[0] += f" in {count(self.files, 'file')}"
        if self.bad_rows:
            parts.append(f"{self.bad_rows:,} unusable")
        if self.unfit_rows:
            parts.append(f"{self.unfit_rows:,} unfit")
        parts.append(count(self.duplicates, "duplicate"))
        if self.validation_rows:
            parts.append(f"{count(self.validation_rows, 'validation row')} ({self.overlap:,} also in training)")
        return f"{self.source}: {', '.join(parts)}"

    def to_json(self) -> Json:
        return {"version": self.stored_version, "ok": not self.errors, **asdict(self)}
