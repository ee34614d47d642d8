"""A server's log as an input of `report`, `verify` and `load`."""

import gzip
import random
import shutil

import pytest

import gpuprobe
from gpuprobe.loading import decode_paths
from gpuprobe.model.engine import Engine
from gpuprobe.model.trace import Process, Trace
from gpuprobe.readers import log_matching, read_inputs
from gpuprobe.util.errors import InputError
from tests.support.commands import invoke, json_of, text_of
from tests.support.common import real_trace, run, unwrapped
from tests.support.log_forms import FILE_FORMS, FORMS
from tests.support.server_logs import (
    SGLANG_READY,
    VLLM_CAPTURING,
    VLLM_READY,
    state_of,
    traceback,
    vllm,
    vllm_opening,
    worker,
)

TRACE = "kineto/vllm-full-decode-rtx3090.json.gz"


def saved(folder, log, name="server.log"):
    (folder / name).write_bytes(log.encode() if isinstance(log, str) else log)
    return folder / name


@pytest.mark.parametrize("log", [VLLM_READY, SGLANG_READY, vllm_opening(mode="0", eager=True)])
@pytest.mark.parametrize("wanted", [[], ["--require", "decode=eager"]])
def test_a_log_proves_nothing(tmp_path, log, wanted):
    result = invoke("verify", saved(tmp_path, log), *wanted)
    assert result.exit_code == 3
    assert "gpuprobe record" in result.stdout
    assert "Evidence: declared" in result.stdout


def test_the_report_of_a_log(tmp_path):
    path = saved(tmp_path, VLLM_READY * 2)
    report = json_of("report", path)
    assert report == gpuprobe.load(path).report_dict()
    assert (report["engine"]["tensor_parallel"], report["findings"]) == (2, [])
    assert set(report["totals"].values()) == {None, False}
    assert (report["log"]["phase"], report["log"]["starts"]) == ("ready", 2)
    capture = {"name": "capture", "start_ns": 56 * 10**9, "duration_ns": 6 * 10**9}
    assert capture in report["ranks"][0]["phases"]
    text = unwrapped(text_of("report", path))
    assert (
        "loading 25 s, compiling 20 s, capturing 10 s (each until the next began); ready after 65 s"
        in text
    )
    assert "7 of 7 graphs, 6 s, took 0.50 GiB" in text
    assert "the last of 2 starts" in text
    assert "Totals" not in text


def test_a_capture_that_freed_memory_has_no_size(tmp_path):
    (path := tmp_path / "log").write_text(VLLM_READY.replace("took 0.50 GiB", "took -6.20 GiB"))
    text = unwrapped(text_of("report", path))
    assert "its size is not known, since free memory rose by 6.20 GiB" in text
    assert gpuprobe.load(path).steps.empty


def test_a_failure_is_shown_as_text(tmp_path):
    printed = traceback("RuntimeError: out of memory \x1b]0;title\x07")
    log = VLLM_CAPTURING + vllm(f"WorkerProc hit an exception.\n{printed}", worker(1), "ERROR")
    text = text_of("report", saved(tmp_path, log))
    assert "while capturing on rank 1 (out of memory): RuntimeError" in text
    assert "\x1b" not in text
    # A report that lies beside the log is no second log.
    saved(tmp_path, text, "report.txt")
    saved(tmp_path, text_of("report", tmp_path, "--format", "json"), "report.json")
    assert read_inputs([tmp_path]).log.name == "server.log"


def test_the_real_downgrade():
    (finding,) = json_of("report", real_trace("logs/vllm-0.25-downgraded.log"))["findings"]
    assert (finding["id"], finding["severity"]) == ("mode-downgraded", "warning")
    assert "FlashInfer" in finding["message"]


def test_a_log_is_told_by_its_content(tmp_path):
    late = lambda log: b"Collecting a package\n" * 20_000 + log  # noqa: E731
    for form in (*FORMS.values(), *FILE_FORMS.values(), late):
        path = saved(tmp_path, form(VLLM_READY.encode()), "data.json")
        assert read_inputs([path]).log.state == state_of(VLLM_READY)


def test_files_that_are_no_server_log(tmp_path):
    files = [real_trace("logs/nccl-info.log"), real_trace("logs/nccl-tests-8x4090.txt")]
    files.append(saved(tmp_path, "vLLM is ready when it says so.\n", "notes.txt"))
    files.append(saved(tmp_path, random.Random(1).randbytes(9999), "blob"))
    files.append(saved(tmp_path, FORMS["docker-json"](b"nginx started\n"), "other.log"))
    for path in files:
        with pytest.raises(InputError, match="log of a vLLM or SGLang server") as refusal:
            read_inputs([path])
        assert refusal.value.exit_code == 2
    saved(tmp_path, VLLM_READY)
    assert "are not traces: blob, notes.txt, other.log." in read_inputs([tmp_path]).caveats[-1]


def test_two_logs_are_not_mixed(tmp_path):
    saved(tmp_path, VLLM_READY)
    saved(tmp_path, gzip.compress(VLLM_READY.encode()), "copy.gz")
    assert read_inputs([tmp_path]).engine.name == "vllm"
    saved(tmp_path, SGLANG_READY, "z.log")
    with pytest.raises(InputError, match="a second server log"):
        read_inputs([tmp_path])


def test_a_log_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="part of the input"):
        invoke("report", tmp_path, "-o", saved(tmp_path, VLLM_READY))


def test_a_log_beside_a_trace():
    inputs = real_trace(TRACE), real_trace("logs/vllm-0.25-downgraded.log")
    alone, both = json_of("report", inputs[0]), json_of("report", *inputs)
    assert alone["ceilings"] and both["ceilings"] == alone["ceilings"]
    assert "mode-downgraded" in [finding["id"] for finding in both["findings"]]
    assert (alone["log"], both["engine"]["version"]) == (None, "0.25.1")
    assert (both["verdict"], both["totals"]) == (alone["verdict"], alone["totals"])
    assert "names none of the trace's pids" in both["caveats"][0]
    assert "draft model" in both["caveats"][0]


@pytest.mark.parametrize("trace", [TRACE, "kineto/torch-eager.json"])
def test_a_stray_log_in_a_folder_changes_nothing(tmp_path, trace):
    shutil.copy(real_trace(trace), tmp_path)
    alone = json_of("report", tmp_path)
    shutil.copy(real_trace("logs/vllm-0.25-downgraded.log"), tmp_path)
    both = json_of("report", tmp_path)
    (note,) = set(both.pop("caveats")) - set(alone.pop("caveats"))
    assert "name it beside the trace" in note
    assert both == alone


def test_a_log_in_a_folder_is_used_if_the_trace_speaks_for_it(tmp_path):
    shutil.copy(real_trace(TRACE), tmp_path)
    log = VLLM_READY.replace("tensor_parallel_size=2", "tensor_parallel_size=1")
    saved(tmp_path, log)
    assert read_inputs([tmp_path], decode_paths).engine.effective_mode == "FULL_AND_PIECEWISE"
    path = saved(tmp_path, vllm_opening(tp=1, mode="0", eager=True))
    assert read_inputs([tmp_path], decode_paths).log is None
    assert read_inputs([tmp_path, path], decode_paths).log.name == path.name
    trace = Trace([Process(pid=30)])
    log_matching.adopt(trace, {path: state_of(VLLM_READY)}, [path], decode_paths)
    assert trace.engine.name == "vllm"


def test_a_table_does_not_make_a_log_a_csv(tmp_path):
    path = saved(tmp_path, "gpu, free (MiB), load (%)\n0, 81000, 0\n" + VLLM_READY)
    assert read_inputs([path]).log.state.phase == "ready"


def test_a_clients_output_gives_way_to_the_servers_log(tmp_path):
    saved(tmp_path, "INFO 08-04 07:00:00 [__init__.py:9] Found a platform.\n", "bench.log")
    saved(tmp_path, VLLM_READY)
    trace = read_inputs([tmp_path])
    assert trace.log.name == "server.log"
    assert "show no server: bench.log" in trace.caveats[-1]


def test_the_same_runs_log_can_withhold_a_proof(tmp_path):
    pid = json_of("report", real_trace(TRACE))["ranks"][0]["pid"]
    log = real_trace("logs/vllm-0.25-downgraded.log").read_bytes().replace(b"37032", b"%d" % pid)
    verdict = json_of("verify", real_trace(TRACE), saved(tmp_path, log))
    assert verdict["verdict"] == "unknown"
    assert "draft model's" in verdict["message"]
    assert "gpuprobe record" in verdict["message"]


@pytest.mark.parametrize(
    ("log", "difference"),
    [("sglang-spec-decode", "the engine is sglang"), ("vllm-0.27-tp2", "it has 2 ranks")],
)
def test_another_runs_log_is_left_out(log, difference):
    report = json_of("report", real_trace(TRACE), real_trace(f"logs/{log}.log"))
    assert (report["log"], report["engine"]["effective_mode"]) == (None, None)
    assert f"of another run, as {difference}" in report["caveats"][0]


def test_the_hooks_outrank_a_log(tmp_path):
    engine = Engine("vllm", "0.35.0+cpu", effective_mode="PIECEWISE", capture_finished=False)
    trace = Trace([Process(pid=30)], engine=engine)
    log_matching.adopt(trace, {tmp_path: state_of(VLLM_READY)}, (), decode_paths)
    assert (engine.effective_mode, engine.capture_finished) == ("PIECEWISE", False)
    assert (engine.tensor_parallel, trace.caveats) == (2, [])


def test_a_trace_does_not_load_the_log_reader():
    imports = {"PYTHONPROFILEIMPORTTIME": "1"}
    assert "gpuprobe.readers.logs" not in run("--help", env=imports).stderr
    loaded = run("verify", real_trace(TRACE), env=imports).stderr
    assert "gpuprobe.model.log_state" in loaded
    assert "gpuprobe.readers.logs.scanning" not in loaded


def test_the_page_of_a_log_shows_its_failure_and_claims_no_steps():
    page = gpuprobe.load(real_trace("logs/vllm-0.15-tp8.log")).report_html()
    assert "RayChannelTimeoutError" in page and "KV cache 897,536 tokens" in page
    assert "of those steps" not in page and "6 ranks" not in page
