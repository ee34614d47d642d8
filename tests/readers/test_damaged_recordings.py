"""A damaged recording gives its intact part and a warning, or a clear error."""

import random
import shutil

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.loading import load_analysis
from gpuprobe.model.recording_format import RING_OFFSET, SPAN
from gpuprobe.model.selection import Choice
from gpuprobe.render.json_text import render_document
from gpuprobe.render.text.report import render_report
from gpuprobe.util.errors import InputError
from tests.support.common import analysed, as_json, rows_of, run, seeds, steps_of
from tests.support.recordings import caveats, decode_loop, unpack_sample

LAUNCHES = ["kind", "requests", "path", "draft_path", "graph_launches", "kernel_launches"]
PAGE = 4096


@pytest.fixture
def recording(record):
    """One with sealed steps and others, in and out of windows."""
    folder = record("""
        from gpuprobe import draft
        recorder().facts(rank=0, world_size=1, engine={"name": "made up"})
        graph = gpu.graph_of(5)
        for index in range(2700):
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
    """By rank and index."""
    return {
        (row["rank"], row["index"]): [row[name] for name in LAUNCHES] for row in rows_of(analysis)
    }


def truncate(data, choose):
    return data[: choose.randrange(PAGE, len(data))]


def overwrite_page(data, choose, filler):
    start = choose.choice([choose.randrange(1, len(data) // PAGE), len(data) // PAGE - 1]) * PAGE
    return data[:start] + filler + data[start + PAGE :]


def zero_page(data, choose):
    return overwrite_page(data, choose, bytes(PAGE))


def garble_page(data, choose):
    return overwrite_page(data, choose, choose.randbytes(PAGE))


def flip_bits(data, choose, count=1):
    changed = bytearray(data)
    for _ in range(count):
        # Much of a file is unused room, so aim at its headers and its end too.
        part = choose.choice([range(len(data))[:1024], range(len(data)), range(len(data))[-6000:]])
        changed[choose.choice(part)] ^= 1 << choose.randrange(8)
    return bytes(changed)


@pytest.mark.parametrize("damage", [truncate, zero_page, garble_page, flip_bits])
@pytest.mark.slow_after_first
def test_what_is_read_is_true_and_what_is_lost_blocks_the_proof(recording, damage):
    data, whole = recording.read_bytes(), launches(analysed(recording))
    verdicts = set()
    for seed in seeds(60, lambda: ("unknown", True) in verdicts):
        recording.write_bytes(damage(data, random.Random(seed)))
        analysis = load_analysis([recording], None, Choice())
        found, report = launches(analysis), build_report(analysis)
        assert found.items() <= whole.items(), seed
        is_whole = sum(rank.step_count for rank in analysis.ranks) == len(whole)
        assert report.verdict.verdict in ("proven" * is_whole, "unknown"), seed
        verdicts.add((report.verdict.verdict, "damaged" in " ".join(report.caveats)))
    assert ("unknown", True) in verdicts


def test_a_changed_count_of_a_step_that_is_not_yet_sealed_is_reported(record):
    folder = record(decode_loop(60))
    (file,) = folder.glob("processes/*.gprec")
    data = file.read_bytes()
    for serial in 55, 60:  # Those nearer the timing window have a copy.
        changed = bytearray(data)
        changed[RING_OFFSET + serial * SPAN.itemsize + SPAN.fields["target"][1] + 1] ^= 0x10
        file.write_bytes(changed)
        verdict = as_json("verify", folder)
        assert verdict["verdict"] == "unknown" and "damaged" in " ".join(verdict["caveats"])
        assert "59 of 59 decode steps" in verdict["message"]


@pytest.mark.parametrize("damage", [truncate, zero_page, garble_page])
def test_format_2_gives_the_steps_before_the_damage(tmp_path, damage):
    file = min(unpack_sample(2, tmp_path).glob("processes/*.gprec"))
    data, whole = file.read_bytes(), launches(analysed(file))
    lengths = set()
    for seed in seeds(150, lambda: len(lengths) > 1):
        file.write_bytes(damage(data, random.Random(seed)))
        analysis = analysed(file)
        found = launches(analysis)
        lengths.add(len(found))
        if len(found) < len(whole):
            # Without its graph's record a replay is still seen, though not its size.
            assert [row[4:] for row in found.values()] == [
                row[4:] for row in list(whole.values())[: len(found)]
            ], seed
            assert "intact part was read" in " ".join(analysis.trace.caveats), seed
    assert len(lengths) > 1


@pytest.mark.parametrize("version", [2, 3])
def test_flipped_bits_give_a_report_or_a_clear_error(tmp_path, version):
    folder = unpack_sample(version, tmp_path)
    files = {file: file.read_bytes() for file in folder.glob("processes/*.gp*")}
    outcomes, expected = set(), {"unknown", "copy the run folder again"}
    for seed in seeds(100, lambda: expected <= outcomes):
        choose = random.Random(seed)
        for file, data in files.items():
            file.write_bytes(flip_bits(data, choose, choose.choice([0, 1, 10, 300])))
        try:
            report = build_report(load_analysis([folder], None, Choice()))
        except InputError as error:
            outcomes.add(str(error).rpartition("; ")[2])
            continue
        outcomes.add(report.verdict.verdict)
        assert render_report(report) and render_document(report)
    assert expected <= outcomes


def test_one_unreadable_file_leaves_the_others_and_blocks_the_proof(recording):
    folder = recording.parents[1]
    other = shutil.copy(recording, recording.with_name("1-1.gprec"))
    other.write_bytes(b"\xff" * 5000)
    assert len(steps_of(folder)) == 2700
    assert "1-1.gprec is damaged beyond reading" in caveats(folder)
    assert as_json("verify", folder)["verdict"] == "unknown"
    recording.unlink()
    result = run("verify", folder)
    assert (result.returncode, "copy the run folder again" in result.stderr) == (2, True)
