"""Reads the index's SQLite tables directly."""

import sqlite3
from contextlib import closing

from disks import INDEX_FILE


def count_rows(cache_directory, table):
    with closing(sqlite3.connect(cache_directory / INDEX_FILE)) as connection:
        (row_count,) = connection.execute(f"SELECT count(*) FROM {table}").fetchone()
    return row_count
