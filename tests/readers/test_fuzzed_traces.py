"""A damaged trace gives a report or an error that names it, and nothing else."""

import os
import random
import re
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.render.text.report import render_report
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util.errors import InputError
from tests.support.common import analysed, rows_of, seeds
from tests.support.torch_writer import write_torch

ROUNDS = int(os.environ.get("GPUPROBE_FUZZ_ROUNDS", 60))
SCHEDULE = build_schedule(Scenario(path="piecewise", ranks=2, steps=4, layers=1))
ODD_NUMBERS = [0, -1, -2, 2**31, 2**32, 2**53, 2**62, 2**63 - 1, -(2**63), 0.5, 1e300]


def flip_bytes(path, choose):
    data = bytearray(path.read_bytes())
    for _ in range(choose.randint(1, 8)):
        data[choose.randrange(len(data))] = choose.choice(b'\0\xff\x80{}[]",:9-')
    path.write_bytes(data)


def replace_a_json_value(path, choose):
    data = path.read_bytes()
    value = choose.choice(list(re.finditer(rb'(?<=": )("[^"]*"|[\d.]+)', data)))
    odd = choose.choice([*map(str, ODD_NUMBERS), "null", '""', '"x"', "[]", "{}", "true", "9" * 30])
    path.write_bytes(data[: value.start()] + odd.encode() + data[value.end() :])


def replace_cells(path, choose):
    with closing(sqlite3.connect(path)) as db, db:
        tables = db.execute("SELECT name FROM sqlite_master WHERE name GLOB '[CN]*'").fetchall()
        (table,) = choose.choice(tables)
        name = choose.choice(db.execute(f"PRAGMA table_info({table})").fetchall())[1]
        value, every = choose.choice([*ODD_NUMBERS, None, "x"]), choose.choice([1, 3, 50])
        db.execute(f"UPDATE {table} SET {name} = ? WHERE rowid % ? = 0", (value, every))


WRITERS = {
    "nsys": lambda path: write_nsys(SCHEDULE, path),
    "unmarked": lambda path: write_nsys(SCHEDULE, path, markers=False),
    "torch": lambda path: write_torch(SCHEDULE, 0, path),
}


@pytest.mark.parametrize(
    ("form", "damage"),
    [
        ("nsys", flip_bytes),
        ("nsys", replace_cells),
        ("unmarked", replace_cells),
        ("torch", flip_bytes),
        ("torch", replace_a_json_value),
    ],
)
def test_damage(tmp_path, form, damage):
    path, outcomes = tmp_path / "trace", Counter()
    WRITERS[form](path)
    whole = path.read_bytes()
    for seed in seeds(ROUNDS, lambda: len(outcomes) == 2):
        path.write_bytes(whole)
        damage(path, random.Random(seed))
        try:
            analysis = analysed(path)
        except InputError as error:
            assert str(error).startswith(f"{path}: "), seed
            outcomes["refused"] += 1
            continue
        assert render_report(build_report(analysis)), seed
        for row in rows_of(analysis):
            assert all(value >= 0 for value in row.values() if isinstance(value, int)), seed
        outcomes["read"] += 1
    assert outcomes["read"] and outcomes["refused"]
