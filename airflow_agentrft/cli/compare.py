"""`agentrft compare`: two evaluations, row by row."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_agentrft.cli.account import Profile, Region, connect
from airflow_agentrft.cli.terminal import AsJson, note, print_json, print_lines, print_table

if TYPE_CHECKING:
    from airflow_agentrft.registry.comparison_page import Comparison, Line

app = typer.Typer()

_SOURCE = "An evaluation job's name or ARN, or its output folder or rows_uri, in S3 or on disk."
_COLUMNS = ("Baseline", "Candidate", "Gain", "90% interval", "Better", "Worse", "Rows", "")


@app.command()
def compare(
    baseline: Annotated[str, typer.Argument(metavar="BASELINE", help=_SOURCE)],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The same, for the other model.")],
    by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Also compare each value of this field.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with the changed answers.")] = None,
    as_json: AsJson = False,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Compare two evaluations row by row, and show which answers got worse."""
    from airflow_agentrft.registry.comparison_page import Comparison
    from airflow_agentrft.registry.pairs import PairedRows
    from airflow_agentrft.rendered import names

    rows = PairedRows.read(baseline, candidate, cache(lambda: connect(profile, region, candidate)))
    fields, shown = [name for given in by or () for name in names(given)], None
    if html:
        shown = Comparison.of(rows, baseline, candidate, fields)
        html.write_bytes(shown.as_page())
        note(f"Wrote {html}.")
    if as_json:
        print_json(rows.summary(fields))
        return
    _print(shown or Comparison.of(rows, baseline, candidate, fields))
    if not html:
        note("To read the answers that changed, add --html FILE.")


def _print(comparison: Comparison) -> None:
    print_table(map(_cells, comparison.lines), ("Metric", *_COLUMNS))
    for section in comparison.sections:
        for field, (lines, count) in section.slices.items():
            print_lines([""])
            print_table(map(_cells, lines), (f"{section.line.name} by {field}", *_COLUMNS))
            if len(lines) < count:
                note(f"These are the worst {len(lines)} of {count:,} values. --json lists all.")
    for direction in dict.fromkeys(line.direction for line in comparison.lines if line.direction):
        metrics = ", ".join(line.name for line in comparison.lines if line.direction == direction)
        note(f"{direction.capitalize()}: {metrics}.")
    if comparison.unpaired:
        note(f"Left out: {comparison.unpaired:,} rows that only one side has.")
    if comparison.trained_on:
        note(f"Left out: {comparison.trained_on:,} rows that one of the models was trained on.")


def _cells(line: Line) -> list[object]:
    counts, figures = line.counts, ["-"] * 4
    if line.gain is not None:
        interval = f"{line.gain - line.margin:+.2g} to {line.gain + line.margin:+.2g}" if line.margin else "-"
        figures = [f"{line.baseline:.4g}", f"{line.candidate:.4g}", f"{line.gain:+.3g}", interval]
    rows = f"{counts.compared} of {counts.total}" if counts.compared < counts.total else counts.compared
    return [line.name, *figures, counts.better, counts.worse, rows, line.finding]
