"""gzip and zstd, around every form."""

import gzip
import random
import subprocess
from collections import Counter
from contextlib import contextmanager

import pytest

from gpuprobe.readers.logs import server_log
from gpuprobe.readers.nsys_csv import tables
from gpuprobe.readers.torch import events
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util import files, progress
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import Content
from tests.support.common import ROOT, python
from tests.support.stats_csv import GPU, PLAIN, caveats_of, refusal, totals_of, write, zstd
from tests.support.torch_traces import torch_trace

DATA = b"".join(b"%d,\n" % (n * n) for n in range(40_000))
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\4\0\0\0size"


each_codec = pytest.mark.parametrize("compress", [gzip.compress, zstd], ids=["gzip", "zstd"])


@pytest.fixture
def export(tmp_path):
    write_nsys(build_schedule(Scenario(steps=3, layers=3, ranks=2)), tmp_path / "export")
    return tmp_path / "export"


@each_codec
@pytest.mark.parametrize("form", ["sqlite", "csv", "json"])
def test_every_form_in_several_members(tmp_path, export, private_cache, compress, form):
    data = {"sqlite": export.read_bytes(), "csv": GPU.encode(), "json": torch_trace()}[form]
    packed = compress(data[:5]) + compress(b"") + compress(data[5:])
    expected = totals_of(write(tmp_path / "plain", data))
    assert expected["kernels"]
    assert totals_of(write(tmp_path / "a b?#%h" / "no suffix", packed)) == expected
    assert not list(private_cache.glob("*"))


def test_zstd_may_begin_with_a_skippable_frame(tmp_path):
    assert b"".join(Content(write(tmp_path / "a", SKIPPABLE_FRAME + zstd(DATA)))) == DATA


@each_codec
def test_a_cut_stream_gives_what_it_has_and_says_so(tmp_path, compress):
    whole, cut = (Content(write(tmp_path / f"{n}", compress(DATA)[:n])) for n in (None, -900))
    assert (b"".join(whole), whole.is_cut_off) == (DATA, False)
    plain = b"".join(cut)
    assert plain and DATA.startswith(plain) and cut.is_cut_off


@each_codec
def test_errors_name_the_compressed_file(tmp_path, export, compress):
    data = export.read_bytes()
    for packed, cause in (
        (compress(data) + compress(b"more")[:-3], "truncated"),
        (compress(data[:5000]), "truncated"),
        (compress(data)[:-4] + b"oops", "damaged"),
        (compress(compress(data)), "compressed twice"),
    ):
        message = refusal(write(tmp_path / "a", packed))
        assert message.startswith(f"{tmp_path / 'a'}: ") and cause in message


def test_a_cut_csv_gives_its_complete_rows(tmp_path):
    path = write(tmp_path / "a", gzip.compress(PLAIN.encode())[:-100])
    assert 10 < totals_of(path)["kernels"] < 60
    assert "cut off" in caveats_of(path)


@each_codec
def test_a_compressed_log_in_a_folder_is_passed_over(tmp_path, compress):
    write(tmp_path / "trace", torch_trace())
    write(tmp_path / "server.log.1", compress(b"INFO started\n"))
    assert "are not traces: server.log.1" in caveats_of(tmp_path)


@each_codec
def test_a_bomb_is_refused_before_it_has_expanded(tmp_path, compress):
    content, read = Content(write(tmp_path / "a", compress(bytes(16 << 20)) * 100)), 0
    with pytest.raises(InputError, match="500 times its size"):
        for block in content:
            read += len(block)
    assert read <= files.EXPANSION_IS_FREE_UP_TO


@each_codec
def test_the_limit_on_size_holds_at_any_ratio(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(files, "MAX_PLAIN_BYTES", len(DATA) - 1)
    with pytest.raises(InputError, match="GiB"):
        list(Content(write(tmp_path / "a", compress(DATA))))
    assert b"".join(Content(write(tmp_path / "plain", DATA))) == DATA


@each_codec
def test_progress_counts_the_files_own_bytes(tmp_path, compress):
    path = write(tmp_path / "a", compress(DATA))
    done = [(progress.STAGES[-1].done, progress.STAGES[-1].total) for _ in Content(path)]
    assert done[-1] == (path.stat().st_size,) * 2
    assert not progress.STAGES


@each_codec
def test_damage_is_refused_unless_it_is_harmless_or_reads_as_a_cut(tmp_path, compress):
    generator, plain, path = random.Random(4), DATA[:3000], tmp_path / "a"
    packed, outcomes = compress(plain[:1000]) + compress(plain[1000:]), Counter()
    assert b"".join(Content(write(path, packed))) == plain
    for _ in range(400):
        at = generator.randrange(4, len(packed))
        before_the_damage = b"".join(Content(write(path, packed[:at])))
        assert plain.startswith(before_the_damage)
        damaged = packed[:at] + generator.randbytes(2) + packed[at + generator.choice((0, 2, 99)) :]
        content = Content(write(path, damaged))
        try:
            read = b"".join(content)
        except InputError as error:
            assert str(error).startswith(f"{path}: ") and "file is damaged" in str(error), at
            outcomes["refused"] += 1
            continue
        if not content.is_cut_off:
            assert read == plain, at
        # gzip's checksum is lost with its end, so only what precedes the damage can be vouched for.
        assert read.startswith(before_the_damage), at
        assert compress is gzip.compress or plain.startswith(read), at
        outcomes["cut" if content.is_cut_off else "whole"] += 1
    assert outcomes["refused"] > 300 and outcomes["cut"], outcomes


def test_an_export_needs_neither_pandas_nor_zstandard(export):
    program = f"""
        import sys
        from pathlib import Path
        from gpuprobe.readers import read_inputs
        read_inputs([Path({str(export)!r})])
        print(sorted({{"pandas", "zstandard"}} & set(sys.modules)))
    """
    assert subprocess.check_output(python(program), cwd=ROOT, text=True) == "[]\n"


@each_codec
@pytest.mark.parametrize(
    ("head", "unit", "cause"),
    [
        (b"", b"a", "holds no trace"),
        (b"", b"\0", "holds no trace"),
        (b"", b"Jan 01 00:00:01 host cron[1]: done\n", "holds no trace"),
        (b"SQLite format 3\0", b"a", "nsys did not export"),
        (b'{"traceEvents":[', b'{"ph":"X","cat":"v8"},', "torch profiler did not write"),
        (b"index, power (W), use (%)\n", b"0, 70, 99\n", "in its first"),
        (b"Processing [a] with [b.py]...\n", b"a\n", "in its first"),
        (
            b"INFO 01-01 00:00:00 [api_server.py:1] vLLM API server version 0.15.0\n",
            b"a",
            "expands",
        ),
    ],
)
def test_what_holds_no_trace_is_not_read_to_its_end(
    tmp_path, monkeypatch, compress, head, unit, cause
):
    for module in files, tables, server_log:
        monkeypatch.setattr(module, "SEARCHED_BYTES", 1 << 20)
    monkeypatch.setattr(files, "EXPANSION_IS_FREE_UP_TO", 24 << 20)
    monkeypatch.setattr(events, "_EVENTS_SEARCHED", 1000)

    filler = compress(unit * ((1 << 20) // len(unit)))
    if len(unit) > 1:  # Only the bound on the search is left to end it.
        monkeypatch.setattr(files, "MAX_EXPANSION", 10**9)
    path, reached = write(tmp_path / "a", compress(head) + filler * 400), []

    @contextmanager
    def stage(_, total):
        reached.append(0)
        yield lambda size: reached.__setitem__(-1, reached[-1] + size / total)

    monkeypatch.setattr(files, "stage", stage)
    assert cause in refusal(path)
    assert max(reached) < 0.5
