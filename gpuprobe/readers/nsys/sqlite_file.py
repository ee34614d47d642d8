"""A SQLite file, only ever read. Small tables are queried, and large ones taken by the column."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from gpuprobe.readers.nsys.sqlite_pages import Pages, Wanted
from gpuprobe.util.columns import Ints, constant
from gpuprobe.util.progress import stage


class TruncatedError(sqlite3.DatabaseError):
    pass


@contextmanager
def open_database(path: Path) -> Iterator["Database"]:
    # Immutable: SQLite takes no lock and leaves no file beside the input.
    uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    with path.open("rb") as file, stage(f"Reading {path.name}", path.stat().st_size) as advance:
        pages = Pages(file, advance)
        if pages.is_truncated:
            raise TruncatedError
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            yield Database(connection, pages)


class Database:
    """A table or column that the file lacks reads as empty or null."""

    def __init__(self, connection: sqlite3.Connection, pages: Pages) -> None:
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        self._connection, self._pages = connection, pages
        # Not views or virtual tables, which could run for ever.
        tables = "SELECT name, rootpage FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        self._roots = dict(connection.execute(tables))

    def _describe(self, table: str) -> list[Any]:
        known = table in self._roots
        return self._connection.execute(f"PRAGMA table_xinfo({table})").fetchall() if known else []

    def columns(self, table: str) -> list[str]:
        return [row[1] for row in self._describe(table)]

    def rows(self, table: str, *columns: str, where: str = "1") -> list[Any]:
        if not set(columns) <= set(self.columns(table)):
            return []
        query = f"SELECT {', '.join(columns)} FROM {table} WHERE {where}"
        return self._connection.execute(query).fetchall()

    def value(self, table: str, column: str, where: str = "1") -> str | None:
        rows = self.rows(table, column, where=where)
        return str(rows[0][0]) if rows and rows[0][0] is not None else None

    def read(self, table: str, required: str = "", /, **wanted: Wanted) -> dict[str, Ints]:
        """`required` names, between spaces, the columns without which a table makes no sense."""
        names = self.columns(table)
        if names and (absent := [name for name in required.split() if name not in names]):
            raise sqlite3.DatabaseError(f"{table} has no column {absent[0]}")
        present = {name: want for name, want in wanted.items() if name in names}
        if present and not self._is_plain(table):
            raise sqlite3.DatabaseError(f"{table} is not laid out as nsys writes it")
        by_position = {names.index(name): want for name, want in present.items()}
        columns = self._pages.read(self._roots[table], by_position) if present else []
        length = len(columns[0]) if columns else 0
        nulls = {name: constant(want.if_null, length) for name, want in wanted.items()}
        return nulls | dict(zip(present, columns, strict=True))

    def _is_plain(self, table: str) -> bool:
        """As nsys writes it: each row's record holds all its values, in the declared order."""
        is_utf8 = self._connection.execute("PRAGMA encoding").fetchone() == ("UTF-8",)
        return is_utf8 and not any(
            default is not None or key or generated
            for *_, default, key, generated in self._describe(table)
        )
