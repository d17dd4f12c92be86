"""Reads the manual's pages."""

import re
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
SNIPPETS = ROOT / "docs/snippets"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *```(\S*)[^\n]*\n(.*?)^ *```$", re.M | re.S)


def blocks(page, language):
    return [dedent(code) for tag, code in FENCED.findall(page.read_text()) if tag == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def included_files(page):
    return [(page.parent / path).resolve() for path in re.findall(r"```\{literalinclude\} (\S+)", page.read_text())]
