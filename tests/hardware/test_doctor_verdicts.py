"""`doctor` passes only what it has checked: nccl-tests, warnings, and inputs that show little."""

import gzip
import re
from functools import partial

import pytest
import zstandard

from gpuprobe.hardware.doctor import diagnosis
from gpuprobe.util.errors import GpuprobeError
from tests.support.common import real_trace
from tests.support.doctor_output import HEAD, INIT, LOG, MATRIX, P2P, diagnose_saved, each_line

SUMS = "the sums of real collectives"
NVLINK = "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV4\t0-5\nGPU1\tNV4\t X \t0-5\n"
ENDING = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 0.5 \n#\n"
STARTING = (
    "INFO 01-01 00:00:00 [api_server.py:1] vLLM API server version 0.15.0\n"
    "INFO 01-01 00:00:09 [pynccl.py:1] vLLM is using nccl==2.27.5\n"
)


def output(checks=("0", "0"), *, host="box", ranks=2, title="#wrong", kind="float sum -1", valid=1):
    """Three rows, of which the second has `checks`."""
    lines = [f"# nThread 1 nGpus {ranks} minBytes 4096 iters: 20 validation: {valid} graph: 0"]
    lines += [f"#  Rank {n} Group 0 Pid 7 on {host} device {n} [0x01] GPU" for n in range(ranks)]
    lines += [f"#  size count type redop root{f'  time algbw busbw {title}' * 2}"]
    clean = ["N/A" if check == "N/A" else "0e+00" if title == "error" else "0" for check in checks]
    for size, pair in (4096, clean), (8192, checks), (16384, clean):
        halves = "".join(f"    10.00  {size / 1e4:.2f}  {size / 1e4:.2f}   {one}" for one in pair)
        lines += [f"   {size}  {size // 4}  {kind}{halves}"]
    return "\n".join(lines) + "\n"


def interrupted(text, by="box:7:7 [0] NCCL INFO AllReduce: opCount 0\n"):
    return re.sub(r"(?=    10\.00)", by, text)


FORMS = {
    "plain": str,
    "with-a-log": lambda text: LOG + text,
    "interrupted": interrupted,
    "no-host": partial(interrupted, by="[0] NCCL INFO Launch mode Parallel\n"),
    "dated": partial(interrupted, by="[2025-01-01 00:00:00] box:7:7 [0] NCCL INFO Launch\n"),
    "mpirun": lambda text: each_line("[1,0]<stdout>:{}".format)(interrupted(text)),
    "srun": lambda text: each_line(" 0: {}".format)(interrupted(text)),
    "digits-in-host": lambda text: interrupted(text).replace("box", "3e1f20a"),
    "rows-alone": lambda text: re.sub(r"(?m)^# +(nThread|Rank|size).*\n", "", interrupted(text)),
    "crlf": lambda text: text.replace("\n", "\r\n"),
}


@pytest.fixture
def judge(tmp_path):
    def judge(*contents):
        for place, content in enumerate(contents):
            data = content.encode() if isinstance(content, str) else content
            (tmp_path / f"{place}").write_bytes(data)
        return diagnosis.diagnose_saved([tmp_path / f"{place}" for place in range(len(contents))])

    return judge


def faults(found):
    return [finding.id for finding in found.findings if finding.severity == "warning"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("checks", "title", "verdict"),
    [
        (("0", "0"), "#wrong", "fine"),
        (("0", "N/A"), "#wrong", "fine"),
        (("N/A", "N/A"), "#wrong", "unknown"),
        (("1", "0"), "#wrong", "fault"),
        (("0", "1.04858e+06"), "#wrong", "fault"),
        (("2e-07", "2e-07"), "error", "fine"),
        (("2e-07", "1e-01"), "error", "fault"),
        (("nan", "0e+00"), "error", "fault"),
    ],
)
def test_the_check_of_each_half(judge, form, checks, title, verdict):
    found = judge(FORMS[form](output(checks, title=title) + ENDING))
    assert (found.verdict, faults(found)) == (verdict, ["wrong-sums"] * (verdict == "fault"))
    assert (SUMS in found.checked) == (verdict != "unknown")
    assert found.nccl_tests[0].checked_rows == 3 * (verdict != "unknown")


def test_stray_text_in_a_row_is_no_wrong_sum(judge):
    assert faults(judge(interrupted(output(), " <host> [0] NCCL INFO Launch\n") + ENDING)) == []


@pytest.mark.parametrize(
    "text",
    [
        output(("0", "7"), kind="float none -1"),
        output(("0", "7"), kind="int8 max 0"),
        output() + ENDING.replace("0 OK", "2 FAILED"),
        "# Out of bounds values : 2 FAILED\n",
        output() + ENDING + output(("3", "3")) + ENDING + output() + ENDING,
    ],
)
def test_wrong_sums_of_any_collective_or_run(judge, text):
    assert faults(judge(text)) == ["wrong-sums"]


@pytest.mark.parametrize(
    ("form", "end"),
    [
        (form, end)
        for form in FORMS
        for end in ("   4096  1024", "    10.00  0.41", "   8192  2048", "# Out")
        if (form, end) != ("rows-alone", "   4096  1024")  # That leaves an empty file.
    ],
)
def test_a_run_that_stops(judge, form, end):
    text = FORMS[form]((output() + ENDING).partition(end)[0] + "\n")
    found = judge(text)
    assert found.verdict == "unknown" and SUMS in found.unchecked
    assert "NCCL_P2P_DISABLE=1" in found.findings[0].advice
    assert judge(output() + ENDING, text, MATRIX).verdict == "unknown"


def test_a_hang_without_p2p_is_not_laid_on_it(judge):
    found = judge(LOG.replace("P2P/IPC", "SHM/direct/direct") + output())
    assert "after 16,384 bytes" in found.findings[0].message
    assert "NCCL_P2P_DISABLE" not in found.findings[0].advice


@pytest.mark.parametrize(
    "line",
    [
        "box: Test NCCL failure common.cu:9 'unhandled system error (run with NCCL_DEBUG=INFO) / '",
        "box: Test CUDA failure common.cu:9 'invalid device ordinal'",
        "box: Test timeout (20s) common.cu:9",
        " .. box pid 7: Test failure all_reduce.cu:9",
        "# Avg bus bandwidth    : 0.5 FAILED",
    ],
)
def test_a_run_that_fails(judge, line):
    for before in "", output() + ENDING, output() + "   32768  8192  float sum -1":
        assert faults(judge(f"{before}{line}\n")) == ["benchmark-failed"]


@pytest.mark.parametrize(
    ("text", "words"),
    [(output(ranks=1), "one rank"), (output(valid=0), "no check"), ("", "no check")],
)
def test_a_run_that_could_not_have_failed(judge, text, words):
    found = judge(LOG + text + ENDING)
    assert found.verdict == "unknown" and words in found.message


def test_the_real_runs(judge):
    checked = judge(real_trace("logs/nccl-info.log").read_bytes())
    assert (checked.verdict, checked.nccl_tests[0].checked_rows) == ("fine", 11)
    unchecked = judge(real_trace("logs/nccl-tests-8x4090.txt").read_bytes())
    assert unchecked.verdict == "unknown"
    assert [run.wrong_sums for run in unchecked.nccl_tests] == [None] * 27


@pytest.mark.parametrize(
    "before",
    [
        "",
        "[1] include/shm.h:28 ",
        "misc/shmutils.cc:72 (ncclShmOpen) ",
        "<host>:<pid>:<tid> [0] init.cc:1 ",
        "***:70:71 [0] init.cc:1 ",
        "xxx:xx:xx [0] init.cc:1 ",
        ":70:71 [0] init.cc:1 ",
        "[2025-01-01 00:00:00] [redacted] [0] init.cc:1 ",
        "(Worker_TP0 pid=70) ... ",
        "> ",
        "myhost ",
    ],
)
def test_a_warning_needs_no_host(judge, before):
    for log in "", LOG:
        found = judge(
            f"{log}{before}NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9 bytes\n"
        )
        assert faults(found) == ["nccl-warning"] and "--shm-size" in found.findings[0].advice
    assert judge(f"{LOG}{before}NCCL WARN Failed to open libibverbs.so[.1]\n").verdict == "fine"


@pytest.mark.parametrize(
    "prose",
    [
        "There is no NCCL WARN in this log.",
        "$ grep 'NCCL WARN ' server.log",
        "export NCCL_DEBUG=WARN",
        "Test failure rates are low; 16 4 float values",
    ],
)
def test_prose_is_no_fault(judge, prose):
    assert judge(f"{LOG}{prose}\n").verdict == "fine"
    with pytest.raises(GpuprobeError, match="no NCCL output"):
        judge(prose)


@pytest.mark.parametrize(
    "line",
    [
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1) ran for 600",
        "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "ncclUnhandledCudaError: Call to CUDA function failed.",
    ],
)
def test_an_error_that_nccls_caller_reports(judge, line):
    assert faults(judge(f"{LOG}{line}\n")) == ["nccl-error"]


@pytest.mark.parametrize(
    ("inputs", "verdict"),
    [
        ([MATRIX], "unknown"),
        ([NVLINK], "unknown"),
        ([NVLINK, P2P.format("OK")], "fine"),
        ([NVLINK, P2P.format("NS")], "fault"),
        ([MATRIX, LOG], "fine"),
        ([MATRIX, f"{HEAD}cudaDriverVersion 13000\n"], "unknown"),
        ([re.sub(f".*{INIT}.*\n", "", LOG)], "unknown"),
        ([LOG, re.sub(f".*{INIT}.*\n", "", LOG)], "unknown"),
        ([gzip.compress(LOG.encode())[:-9]], "unknown"),
        ([zstandard.compress(LOG.encode()) + zstandard.compress(b"more")[:-1]], "unknown"),
        ([STARTING + LOG], "unknown"),
        ([STARTING + LOG + "INFO:     Application startup complete.\n"], "fine"),
    ],
)
def test_what_shows_too_little(judge, inputs, verdict):
    assert judge(*inputs).verdict == verdict


def test_the_command_says_what_it_checked(tmp_path):
    seen = diagnose_saved(tmp_path, output() + ENDING)
    assert (seen.exit_code, seen["checked"]) == (0, [SUMS])
    assert f"correct results in 3 rows. Checked: {SUMS}. Not checked: PCIe links," in seen.text
    assert diagnose_saved(tmp_path, output(("0", "1"))).exit_code == 1
    assert diagnose_saved(tmp_path, output()).exit_code == 3


def test_a_folder_names_what_it_passed_over(tmp_path):
    (tmp_path / "rank-0").write_text(LOG)
    (tmp_path / "notes").write_text("nothing")
    (tmp_path / "older").mkdir()
    assert "notes, older." in diagnosis.diagnose_saved([tmp_path]).caveats[0]
