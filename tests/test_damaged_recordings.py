"""A damaged recording gives its intact part and a warning, or a clear error."""

import random
import shutil

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.errors import InputError
from gpuprobe.record.format import BLOCK_BYTES, HEADER_BYTES
from gpuprobe.render.json_text import render_document
from gpuprobe.render.report_text import render_report
from tests.recordings import caveats
from tests.support import analysed, as_json, rows_of, run, steps_of

LAUNCHES = ["kind", "requests", "path", "draft_path", "graph_launches", "kernel_launches"]
PAGE = 4096


@pytest.fixture
def recording(record):
    """One with several blocks of most kinds, and steps in and out of a window."""
    folder = record("""
        from gpuprobe import draft
        recorder().facts(rank=0, world_size=1, engine={"name": "made up"})
        graph = gpu.graph_of(5)
        for index in range(1300):
            with step("decode", requests=index):
                recorder().decide_step("full", 4, "graph-matches")
                gpu.replay(graph), gpu.allreduce(8)
                with draft():
                    for _ in range(150 if index < 21 else 1):
                        gpu.kernel()
        """)
    (file,) = folder.glob("processes/*.gprec")
    return file


def launches(analysis):
    names = [analysis.ranks[0].steps[name].tolist() for name in LAUNCHES] if analysis.ranks else []
    return list(zip(*names, strict=True))


def truncate(data, choose):
    return data[: choose.randrange(HEADER_BYTES, len(data))]


def overwrite_page(data, choose, filler):
    start = choose.randrange(1, len(data) // PAGE) * PAGE
    return data[:start] + filler + data[start + PAGE :]


def zero_page(data, choose):
    return overwrite_page(data, choose, bytes(PAGE))


def garble_page(data, choose):
    return overwrite_page(data, choose, choose.randbytes(PAGE))


def flip_bits(data, choose):
    changed = bytearray(data)
    for _ in range(choose.choice([1, 10, 300])):
        # Most of a file is counters and unused room, so aim at the header and the first records.
        block = HEADER_BYTES + choose.randrange(len(data) // BLOCK_BYTES) * BLOCK_BYTES
        place = choose.choice([choose.randrange(168), *[block + choose.randrange(2000)] * 30])
        changed[place] ^= 1 << choose.randrange(8)
    return bytes(changed)


@pytest.mark.parametrize("damage", [truncate, zero_page, garble_page])
def test_what_is_read_from_a_file_that_lost_data_is_true(recording, damage):
    data, whole = recording.read_bytes(), launches(analysed(recording))
    lengths = set()
    for seed in range(80):
        recording.write_bytes(damage(data, random.Random(seed)))
        analysis = analysed(recording)
        found = launches(analysis)
        lengths.add(len(found))
        if found != whole:
            # Without its graph's record a replay is still seen, though not its size.
            assert [row[4:] for row in found] == [row[4:] for row in whole[: len(found)]], seed
            assert "intact part was read" in " ".join(analysis.trace.caveats), seed
            assert build_report(analysis).verdict.verdict == "unknown", seed
    assert len(lengths) > 3 and max(lengths) > 1000


def test_flipped_bits_give_a_report_or_a_clear_error(recording):
    data = recording.read_bytes()
    outcomes = set()
    for seed in range(200):
        recording.write_bytes(flip_bits(data, random.Random(seed)))
        try:
            analysis = analysed(recording)
        except InputError as error:
            outcomes.add(str(error).rpartition("; ")[2])
            continue
        report = build_report(analysis)
        outcomes.add(report.verdict.verdict)
        assert render_report(report) and render_document(report)
        # A changed device number can add a rank, but nothing may add a step.
        assert all(row["index"] < 1300 for row in rows_of(analysis))
    assert {"proven", "unknown", "copy the run folder again"} <= outcomes


def test_one_unreadable_file_leaves_the_others_and_blocks_the_proof(recording):
    folder = recording.parents[1]
    other = shutil.copy(recording, recording.with_name("1-1.gprec"))
    other.write_bytes(b"\xff" * 5000)
    assert len(steps_of(folder)) == 1300
    assert "1-1.gprec is damaged beyond reading" in caveats(folder)
    assert as_json("verify", folder)["verdict"] == "unknown"
    recording.unlink()
    result = run("verify", folder)
    assert (result.returncode, "copy the run folder again" in result.stderr) == (2, True)
