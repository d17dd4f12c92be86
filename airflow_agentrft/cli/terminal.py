"""Prints text that came from a job or a server. It is never read as rich's markup or as a terminal's escapes."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation. Scripts are never asked.")]

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, the marks that reorder text, and lone surrogates, which no encoding can write.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {
    **dict.fromkeys(("Completed", "ok"), "green"),
    **dict.fromkeys(("Failed", "DeleteFailed", "fail"), "red"),
    **dict.fromkeys(("Stopping", "Stopped", "warn", "unchecked"), "yellow"),
    "InProgress": "cyan",
    "skip": "dim",
}
_UNLIMITED_WIDTH = 100_000


def plain(value: object) -> str:
    """Colour codes are dropped, and any other control character is spelled out."""
    text = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _COLOURS.sub("", str(value)))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    return plain(re.sub(r"\s*\n\s*", " ", text.strip()))


def note(text: str) -> None:
    """One line on standard error, which leaves standard output to the result."""
    print(one_line(text), file=sys.stderr, flush=True)


def confirm(question: str, yes: bool) -> None:
    if not yes and sys.stdin.isatty():
        typer.confirm(question, abort=True, err=True)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(plain(line))
    sys.stdout.flush()


def print_findings(errors: Iterable[object], warnings: Iterable[object]) -> None:
    for label, colour, findings in (("error", "red", errors), ("warning", "yellow", warnings)):
        for finding in findings:
            typer.echo(f"{typer.style(label, fg=colour)}: {plain(finding)}")


def print_json(value: Any, *, indent: int | None = 2) -> None:
    import msgspec

    # msgspec turns dataclasses and times into plain values. JSON has no NaN or Infinity, so those become null.
    strict = json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=indent), flush=True)


def coloured(status: str) -> Text:
    from rich.text import Text

    return Text(plain(status), _STYLES.get(status, ""))


def print_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[cell if isinstance(cell, Text) else Text(plain(cell)) for cell in row] for row in rows]
    columns = [Column(Text(plain(header))) for header in headers or [""] * len(cells[0])]
    table = Table(*columns, box=None, show_header=bool(headers), pad_edge=False)
    for row in cells:
        table.add_row(*row)
    # The terminal does the wrapping: a name, an ARN or a command that was broken over lines could not be copied.
    screen = Console(markup=False, emoji=False, highlight=False, width=_UNLIMITED_WIDTH, height=1)
    with screen.capture() as captured:
        screen.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
