"""Decodes damaged copies of a database with the given library, and prints why each was refused."""

import random
import sqlite3
import sys
from pathlib import Path

from gpuprobe.readers.nsys import sqlite_pages
from gpuprobe.readers.nsys.sqlite_pages import Pages, Wanted

PAGE = 512
sqlite_pages.LIBRARY, path = map(Path, sys.argv[1:])
whole, choose = path.read_bytes(), random.Random(0)
for _ in range(1500):
    data = bytearray(whole)
    for _ in range(choose.randint(1, 6)):
        # A page's header and cell pointers are at its start.
        offset = choose.randrange(choose.choice([16, 40, PAGE]))
        byte = choose.choice([0, 1, 2, 0x7F, 0x80, 0xFF, choose.randrange(256)])
        data[choose.randrange(len(data) // PAGE) * PAGE + offset] = byte
    with path.open("r+b", buffering=0) as file:
        file.write(data)
        try:
            Pages(file, lambda _: None).read(2, {0: Wanted(0), 2: Wanted(0, len), 3: Wanted(0)})
        except sqlite3.DatabaseError as error:
            print(error)
