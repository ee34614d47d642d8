"""CSVs in other units, saved by spreadsheets, cut off and damaged."""

import csv
import io
import random
from contextlib import suppress

import pytest

from gpuprobe.readers.nsys_csv import rows as csv_rows
from gpuprobe.readers.nsys_csv import tables
from gpuprobe.util.errors import GpuprobeError
from tests.support.stats_csv import (
    API,
    API_SUM,
    BANNER,
    GPU,
    GPU_HEADER,
    KERNEL_SUM,
    PLAIN,
    ROWS,
    TOTALS,
    caveats_of,
    contents_of,
    gpu_csv,
    pair,
    refusal,
    report_of,
    totals_of,
    write,
)

OPERATIONS = [(start, start + time, 0, 7, id_, name) for start, time, id_, _, name in ROWS]


def respelled(text, time=str, count=str, unit="ns", delimiter=",", **options):
    header, *rows = csv.reader(io.StringIO(text.replace("(ns)", f"({unit})")))
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerow(header)
    for row in rows:
        rest = [count(int(cell)) if cell.isdecimal() else cell for cell in row[2:]]
        writer.writerow([time(int(row[0])), time(int(row[1])), *rest])
    return out.getvalue()


def grouped(mark):
    return lambda number: f"{number:,}".replace(",", mark)


def german_microseconds(ns):
    return f"{ns / 1000:,.3f}".translate(str.maketrans(",.", ".,"))


SPELLINGS = {
    "banner": "Generating SQLite file r.sqlite\n" + BANNER.format("cuda_gpu_trace") + PLAIN + "\n",
    "notes": "sep=,\nMy run,,,,\n,,,,\n" + PLAIN + ",,,,,,,,\nSaved by me,,,,,,,,\n",
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r"),
    "no last line feed": PLAIN.rstrip(),
    "utf-16": respelled(PLAIN, delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "quoted": respelled(PLAIN, quoting=csv.QUOTE_ALL),
    "microseconds": respelled(PLAIN, lambda ns: f"{ns / 1000:.3f}", unit="us"),
    "exact seconds": respelled(PLAIN, lambda ns: f"{ns / 1e9:.9f}", unit="sec"),
    "german": respelled(PLAIN, german_microseconds, grouped("."), "µs", ";"),
    "dots": respelled(PLAIN, grouped("."), grouped("."), delimiter=";"),
    "commas": respelled(PLAIN, grouped(","), grouped(",")),
    "french": respelled(PLAIN, grouped("\N{NARROW NO-BREAK SPACE}"), delimiter=";"),
    "swiss": respelled(PLAIN, grouped("'"), delimiter=";"),
    "exact exponents": respelled(PLAIN, lambda ns: f"{ns:.11E}"),
    "floats": respelled(PLAIN, float, float),
}


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    """As a big file is read: in chunks, of which only the ends are sampled."""
    if request.param == "in pieces":
        monkeypatch.setattr("gpuprobe.util.files.BLOCK_BYTES", 333)
        monkeypatch.setattr(tables, "_CHUNK_BYTES", 1500)
        monkeypatch.setattr(csv_rows, "_SAMPLE_BYTES", 100)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_rows(tmp_path, pieces, spelling):
    path = write(tmp_path / "a.csv", SPELLINGS[spelling])
    assert contents_of(path) == [(None, 0, [], OPERATIONS)]
    assert "rounded" not in caveats_of(path)


def test_milliseconds_are_read_and_their_rounding_is_said(tmp_path):
    path = write(tmp_path / "a", respelled(PLAIN, lambda ns: f"{ns / 1e6:.4f}", unit="ms"))
    ((_, _, _, ran),) = contents_of(path)
    assert [row[0] for row in ran] == pytest.approx([row[0] for row in ROWS], abs=50)
    assert "rounded to 100 ns" in caveats_of(path)


@pytest.mark.parametrize(
    ("unit", "time"),
    [("sec", lambda ns: f"{ns / 1e9:.4f}"), ("ns", lambda ns: f"{ns + 8e7:.2E}")],
)
def test_times_that_lost_their_digits_give_counts_and_no_times(tmp_path, unit, time):
    files = pair(tmp_path, respelled(GPU, time, unit=unit), respelled(API, time, unit=unit))
    assert totals_of(*files) == TOTALS | {"gpu_busy_ns": None, "complete": False}
    assert "rounded to 100 µs" in caveats_of(*files)
    assert report_of(*files).verdict.verdict == "unknown"


def test_only_the_late_times_lose_digits_in_excel(tmp_path, pieces):
    text = gpu_csv(*((99_998_000_001 + 50_003 * n, 864, n + 1, 0, "k") for n in range(60)))
    path = write(tmp_path / "a", respelled(text, lambda ns: f"{ns:.5E}" if ns > 1e11 else ns))
    assert (totals_of(path)["kernels"], totals_of(path)["gpu_busy_ns"]) == (60, None)


def in_microseconds(*rows):
    header = GPU_HEADER.replace("(ns)", "(us)").replace(",", ";")
    return "\n".join([header, *(f"{row};1;;H100 (0);1;7;k" for row in rows), ""])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (in_microseconds("81,707;1,152;5"), 'line 2: "81,707" under Start (us) may have a decimal'),
        (in_microseconds("81.707.895;1.152;5"), "a spreadsheet took for thousands"),
        (in_microseconds("81.707.895;1.152;5", "81.912.759;0.864;6"), 'line 3: "0.864"'),
        (PLAIN.replace(",4333,", ",4.3E+03,"), 'line 32: "4.3E+03" under CorrId'),
        (PLAIN.replace(",9504,", ",#####,"), 'line 32: "#####" under Duration (ns)'),
        (PLAIN.replace(",9504,", ",,"), 'line 32: "" under Duration (ns)'),
        (PLAIN.replace(",9504,", ",9,504,"), "line 32 does not have the header's 9 cells"),
    ],
)
def test_a_number_is_never_guessed(tmp_path, text, words):
    assert words in refusal(write(tmp_path / "a", text))


@pytest.mark.parametrize("cell", ["n/a", '"9,5"', "9.5"])
def test_a_bad_cell_between_the_samples_is_found(tmp_path, pieces, cell):
    assert "line 32" in refusal(write(tmp_path / "a", PLAIN.replace(",9504,", f",{cell},")))


@pytest.mark.parametrize("lost", [3, 13, 30])
def test_a_file_cut_inside_a_row_gives_the_rows_before(tmp_path, lost):
    path = write(tmp_path / "a", PLAIN[:-lost])
    assert contents_of(path)[0][3] == OPERATIONS[:-1]
    assert "cut off" in caveats_of(path)


def test_damage_gives_a_result_or_a_message(tmp_path):
    generator = random.Random(4)
    calls = API_SUM + "1.0,9,500,1.0,cudaGraphLaunch\n"
    samples = [GPU + "\n" + API, API, KERNEL_SUM + "\n" + calls, respelled(GPU, delimiter=";")]
    splinters = [*'",;.-e\n\r\t\0 9é', "9" * 25, "1e99", "nan", "inf", "(ms)", GPU_HEADER]
    results = 0
    for _ in range(200):
        text = generator.choice(samples)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(text))
            text = text[:at] + generator.choice(splinters) + text[at + generator.randrange(6) :]
        with suppress(GpuprobeError):
            report_of(write(tmp_path / "a", text))
            results += 1
    assert 20 < results < 180
