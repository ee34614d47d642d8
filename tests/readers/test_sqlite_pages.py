"""Our decoder of SQLite's pages, against SQLite itself and on damaged files."""

import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gpuprobe.readers.nsys.sqlite_file import open_database
from gpuprobe.readers.nsys.sqlite_pages import Wanted
from tests.support.common import ROOT, only_in_a_full_run

NULL = -7
EVERY_WIDTH = [
    0,
    1,
    *(sign * 2**bits + d for bits in range(63) for sign in (1, -1) for d in (-1, 0)),
]


def fill(path, definition, rows, *pragmas):
    with closing(sqlite3.connect(path)) as db, db:
        for pragma in pragmas:
            db.execute(f"PRAGMA {pragma}")
        db.execute(f"CREATE TABLE t {definition}")
        db.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", rows)
        db.execute("DELETE FROM t WHERE id % 11 = 0")
        db.execute("ALTER TABLE t ADD COLUMN later INTEGER")
        db.execute("UPDATE t SET later = id WHERE id % 5 = 0")


def assert_read_as_sqlite_does(path):
    texts = []

    def number_of(text):
        texts.append(text.decode())
        return len(texts) - 1

    numbers = dict.fromkeys(("later", "number", "id", "absent"), Wanted(NULL))
    with open_database(path) as database:
        columns = database.read("t", **numbers, text=Wanted(NULL, number_of))
        without_text = database.read("t", **numbers)
    with closing(sqlite3.connect(path)) as db:
        expected = db.execute("SELECT later, number, id, NULL, text FROM t").fetchall()
    found = [
        (*(None if n == NULL else n for n in row), None if text == NULL else texts[text])
        for *row, text in zip(*(c.tolist() for c in columns.values()), strict=True)
    ]
    assert found == expected and expected
    assert all((without_text[name] == columns[name]).all() for name in numbers)


def varied_rows(count, longest):
    choose = random.Random(0)
    for row in range(count):
        text = choose.choice([None, "", "µs", "x" * choose.randrange(longest) + str(row)])
        yield row, os.urandom(row % 9), text, choose.choice([None, *EVERY_WIDTH, 2**63 - 1])


@pytest.mark.parametrize(
    ("pragma", "count", "longest"),
    [
        ("page_size = 512", 9000, 1500),
        ("page_size = 4096", 2000, 13000),
        ("page_size = 65536", 300, 200_000),
        ("auto_vacuum = FULL", 2000, 5000),
    ],
)
def test_columns_equal_sqlites(tmp_path, pragma, count, longest):
    definition = "(id INTEGER, skipped BLOB, text TEXT, number INTEGER)"
    fill(tmp_path / "t", definition, varied_rows(count, longest), pragma)
    assert_read_as_sqlite_does(tmp_path / "t")


@pytest.mark.parametrize(
    ("column", "pragma"),
    [
        ("", "encoding = 'UTF-16'"),
        ("PRIMARY KEY", "page_size = 512"),
        ("DEFAULT 1", "page_size = 512"),
    ],
)
def test_a_layout_that_nsys_does_not_write_is_refused(tmp_path, column, pragma):
    fill(tmp_path / "t", f"(id INTEGER {column}, skipped, text, number)", [(1, 0, "a", 3)], pragma)
    with open_database(tmp_path / "t") as database, pytest.raises(sqlite3.Error, match="laid out"):
        database.read("t", id=Wanted(0))


def test_a_float_is_a_number_and_a_text_is_not(tmp_path):
    fill(tmp_path / "t", "(id, skipped, text, number)", [(1, 0, "a", 3e9)])
    assert_read_as_sqlite_does(tmp_path / "t")
    with open_database(tmp_path / "t") as database, pytest.raises(sqlite3.Error, match="as text"):
        database.read("t", text=Wanted(0))


def test_a_view_is_never_run(tmp_path):
    with closing(sqlite3.connect(tmp_path / "t")) as db:
        endless = "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id FROM n) SELECT id FROM n"
        db.execute(f"CREATE VIEW t AS {endless}")
    with open_database(tmp_path / "t") as database:
        assert database.rows("t", "id") == [] and not len(database.read("t", id=Wanted(0))["id"])


def test_the_sanitizers_find_nothing_on_damaged_pages(request, tmp_path):
    only_in_a_full_run("builds with sanitizers")
    library = tmp_path / "pages.so"
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    source = ROOT / "csrc/reader/sqlite_pages.cpp"
    subprocess.run(["g++", "-std=c++17", "-O1", *flags, source, "-o", library], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    definition = "(id INTEGER, skipped BLOB, text TEXT, number INTEGER)"
    fill(tmp_path / "t", definition, varied_rows(120, 1500), "page_size = 512")
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    command = ["setarch", "-R", "env", f"LD_PRELOAD={' '.join(runtimes)}", sys.executable]
    result = subprocess.run(
        [*command, "-m", "tests.support.programs.damage_pages", library, tmp_path / "t"],
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert len(set(result.stdout.splitlines())) >= 8, "the damage must reach many of the checks"
