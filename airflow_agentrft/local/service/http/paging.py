"""Pages of a listing. A token names the last item served, so changes between pages neither skip nor repeat one."""

import base64
import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.wire import Json

Item = TypeVar("Item")
SortKey = tuple[Any, ...]


def page(
    ordered: Sequence[Item],
    key: Callable[[Item], SortKey],
    params: Json,
    *,
    keep: Callable[[Item], bool] = lambda _: True,
    size: int = 10,
    order: str = "Ascending",
) -> tuple[list[Item], Json]:
    """Cut a page from items that ascend by `key`. Returns it with the `NextToken` field, if more follow."""
    descending = params.get("SortOrder", order) == "Descending"
    start, end = 0, len(ordered)
    if "NextToken" in params:
        try:
            last = tuple(json.loads(base64.b64decode(params["NextToken"])))
            if descending:
                end = bisect_left(ordered, last, key=key)
            else:
                start = bisect_right(ordered, last, key=key)
        except (ValueError, TypeError):
            raise invalid("The NextToken is not one that this listing gave out.") from None
    remaining = reversed(ordered[start:end]) if descending else ordered[start:end]
    size = params.get("MaxResults", size)
    found = list(islice(filter(keep, remaining), size + 1))
    if len(found) <= size:
        return found, {}
    return found[:size], {"NextToken": base64.b64encode(json.dumps(key(found[size - 1])).encode()).decode()}


def page_of_summaries(summaries: list[Json], params: Json, field: str, name: str, order: str = "Ascending") -> Json:
    """A whole reply for the small listings, which share their filters. `name` is the summaries' name field."""
    by = name if params.get("SortBy", "").endswith("Name") else "CreationTime"
    after, before = params.get("CreationTimeAfter", 0), params.get("CreationTimeBefore", float("inf"))

    def key(summary: Json) -> SortKey:
        # Ties are broken by what the item is, and not by its place, which a deletion would shift.
        return summary[by], summary[name], summary.get("ModelPackageVersion", summary.get("HubContentVersion", 0))

    def keep(summary: Json) -> bool:
        return after < summary["CreationTime"] < before and params.get("NameContains", "") in summary[name]

    found, token = page(sorted(summaries, key=key), key, params, keep=keep, order=order)
    return {field: found, **token}
