"""How much work a request holds, beyond what the request itself says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_agentrft.datasets.check.report import Report


@dataclass
class Workload:
    """Filled in by the lookups and checks that build the request. A count is None if the data was not fully read."""

    rows: int | None = None
    #: In all rows, by a rule of thumb.
    tokens: int | None = None
    #: In all rows, at most.
    most_tokens: int | None = None
    longest_row_bytes: int | None = None
    #: Rows with a picture, a video or a document, whose tokens the counts above leave out.
    media_rows: int = 0
    #: The recipe's, since an AgentRFT request holds only the hyperparameters that differ from them.
    defaults: dict[str, str] = field(default_factory=dict)

    def take_size(self, report: Report) -> Workload:
        self.rows, self.tokens = report.rows, report.estimated_tokens
        self.most_tokens, self.longest_row_bytes = report.most_tokens, report.longest_row_bytes
        self.media_rows = report.media_rows
        return self
