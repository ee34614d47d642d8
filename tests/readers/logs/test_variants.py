"""Rarer spellings of a log, each of which reads as the usual one."""

import pytest

from tests.support.log_forms import journal_json
from tests.support.server_logs import SGLANG_CAPTURING, SGLANG_READY, sglang, state_of, traceback

FAILED = SGLANG_CAPTURING + sglang(f"Scheduler hit an exception: {traceback('OSError: né')}", "TP0")


@pytest.mark.parametrize(
    "prefix",
    [
        "Aug 04 07:38:50 llm[7]: ",
        "2026-08-04T07:38:50+00:00 llm[7]: ",
        "2026-08-04T07:38:50Z gpu-1 llm[7]: ",
    ],
)
def test_journald_with_no_host_or_in_utc(prefix):
    for log in FAILED, "vllm: error: no such flag\n":
        assert state_of("".join(f"{prefix}{line}\n" for line in log.split("\n"))) == state_of(log)


def test_journalds_json_sequence():
    entries = journal_json(FAILED.encode()).splitlines(keepends=True)
    assert state_of(b"".join(b"\x1e" + entry for entry in entries)) == state_of(FAILED)


def test_a_capture_on_an_npu():
    log = SGLANG_READY.replace("cuda graph begin", "npu graph begin")
    assert state_of(log.replace("cuda graph end", "npu graph end")) == state_of(SGLANG_READY)
