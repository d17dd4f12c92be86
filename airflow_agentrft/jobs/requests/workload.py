"""How much work a request holds, beyond what the request itself says."""

from dataclasses import dataclass, field


@dataclass
class Workload:
    """Filled in by the lookups and checks that build the request. A count is None if the data was not fully read."""

    rows: int | None = None
    #: In all rows, by a rule of thumb.
    tokens: int | None = None
    #: The recipe's, since an AgentRFT request holds only the hyperparameters that differ from them.
    defaults: dict[str, str] = field(default_factory=dict)
