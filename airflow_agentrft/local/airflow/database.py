"""Copies Airflow's SQLite database."""

import sqlite3
from contextlib import closing
from pathlib import Path


def copy_database(source: Path, target: Path) -> None:
    """Replace what `target` holds. Unlike a file copy, this is safe under open connections."""
    with closing(sqlite3.connect(source)) as origin, closing(sqlite3.connect(target)) as copy:
        copy.execute("PRAGMA synchronous=OFF")
        origin.backup(copy)
