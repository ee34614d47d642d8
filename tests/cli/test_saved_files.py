"""Every command reads a text file alike, however it was compressed or encoded."""

import gzip
import os
import threading
from contextlib import closing

import msgspec
import pytest

from gpuprobe.hardware.allreduce.floor_file import read_floor
from gpuprobe.hardware.doctor.saved import read_saved
from gpuprobe.live.sources.followed_log import FollowedLog
from gpuprobe.live.sources.log_sources import source_of
from gpuprobe.upgrade.accept.questions import read_questions
from gpuprobe.upgrade.results.read import read_result
from gpuprobe.util.errors import InputError
from tests.support.commands import invoke, json_of
from tests.support.comparisons import acceptance
from tests.support.doctor_output import LOG, MATRIX
from tests.support.server_logs import VLLM_CAPTURING, VLLM_READY, traceback, vllm, worker
from tests.support.stats_csv import GPU, totals_of, write, zstd
from tests.support.torch_traces import torch_trace

FAILED = VLLM_CAPTURING + vllm(
    f"WorkerProc hit an exception.\n{traceback('OSError: né')}", worker(1), "ERROR"
)
TIMINGS = "   8192   2048   float   sum   -1   0.20   40.96   71.68   0\n"
SAVED = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstd(text.encode()),
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-in-zstd": lambda text: zstd(text.encode("utf-16")),
}


def status_of(path):
    status = json_of("status", path)
    return status["phase"], status["summary"], status["engine"]


READERS = {
    "report of a trace": (torch_trace().decode(), totals_of),
    "report of a CSV": (GPU, totals_of),
    "report of a log": (FAILED, lambda path: json_of("report", path)["log"]),
    "status": (FAILED, status_of),
    "wait": (FAILED, lambda path: "OSError: né" in invoke("wait", path, "--timeout=0.1").output),
    "doctor": (MATRIX + LOG, lambda path: read_saved([path])),
    "--floor": (TIMINGS, read_floor),
    "--requests": ('{"prompt": "né"}\n', read_questions),
    "diff": (msgspec.json.encode(acceptance()).decode(), read_result),
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_takes_every_form(tmp_path, reader):
    text, read = READERS[reader]
    assert (expected := read(write(tmp_path / "file", text)))
    for name, save in SAVED.items():
        assert read(write(tmp_path / "file", save(text))) == expected, name


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_refuses_a_wrong_checksum(tmp_path, reader):
    text, read = READERS[reader]
    with pytest.raises(InputError, match="the gzip file is damaged"):
        read(write(tmp_path / "file", SAVED["gzip"](text)[:-8] + bytes(8)))


@pytest.mark.parametrize("reader", ["report of a trace", "report of a CSV"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_is_named_as_the_cause(tmp_path, reader, encoding):
    text, read = READERS[reader]
    with pytest.raises(InputError, match="UTF-16 with no byte-order mark"):
        read(write(tmp_path / "file", text.encode(encoding)))


@pytest.mark.parametrize("reader", ["report of a log", "status", "wait", "doctor"])
@pytest.mark.parametrize("form", ["utf-16-le", "utf-16-be"])
def test_a_log_that_goes_on_in_utf8_is_refused(tmp_path, reader, form):
    text, read = READERS[reader]
    with pytest.raises(InputError, match="it begins in UTF-16 and goes on in UTF-8"):
        read(write(tmp_path / "file", SAVED[form](text) + FAILED.encode()))


@pytest.mark.parametrize("form", ["utf-16-le", "utf-16-be"])
def test_utf16_whose_bytes_are_letters_is_not_taken_for_that(tmp_path, form):
    path = write(tmp_path / "file", SAVED[form](f"{'あいうえお' * 9}\n{FAILED}"))
    assert status_of(path)[0] == "failed"


def test_spaces_around_an_events_name_change_nothing(tmp_path):
    padded = msgspec.json.decode(torch_trace())
    for event in padded["traceEvents"]:
        event["name"] = f" {event['name']}\N{NO-BREAK SPACE}"
    expected = json_of("report", write(tmp_path / "file", torch_trace()))
    assert json_of("report", write(tmp_path / "file", msgspec.json.encode(padded))) == expected


@pytest.mark.parametrize("form", ["gzip", "zstd"])
def test_a_log_that_is_cut_off_says_so(tmp_path, form):
    path = write(tmp_path / "file", SAVED[form](FAILED) + SAVED[form]("more\n")[:-2])
    for command in "report", "status":
        assert f"The {form} file is cut off" in " ".join(json_of(command, path)["caveats"])


def test_a_compressed_log_is_read_again_when_it_changes(tmp_path):
    path = write(tmp_path / "file", SAVED["zstd"](VLLM_CAPTURING))
    log = FollowedLog([source_of(path)])
    assert log.read().state.phase == log.read().state.phase == "capturing"
    os.utime(write(path, SAVED["zstd"](VLLM_READY)), (1, 1))
    state = log.read().state
    assert (state.phase, state.starts) == ("ready", 1)


@pytest.mark.parametrize("reader", ["doctor", "--floor", "--requests"])
def test_a_pipe_reads_as_a_file_does(tmp_path, reader):
    text, read = READERS[reader]
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[SAVED["zstd"](text)], daemon=True).start()
    assert read(pipe) == read(write(tmp_path / "file", text))


def test_a_followed_pipe_must_be_unpacked_first(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with closing(FollowedLog([source_of(pipe)])) as log:
        pipe.write_bytes(SAVED["gzip"](VLLM_READY))
        with pytest.raises(InputError, match="gzip -dc"):
            log.read()
