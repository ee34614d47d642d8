"""Results as inputs. The benchmark files are made up, in the fields that the engines write."""

import json
import math
import re
import shutil
import statistics

import msgspec
import pytest

from gpuprobe.analysis.setup import Setup
from gpuprobe.model.manifest import RESULT, create_run_folder, describe_run
from gpuprobe.readers import is_input, read_inputs
from gpuprobe.upgrade.results.benchmarks import Benchmark
from gpuprobe.upgrade.results.read import read_result
from gpuprobe.upgrade.results.result import Acceptance, Load, Row
from gpuprobe.util.errors import InputError, ResultFileError
from tests.support.common import real_part, real_trace, run, unwrapped
from tests.support.comparisons import acceptance

LOAD = Load(requests=8, concurrency=4, rate=None, input_tokens=32, output_tokens=16, seed=None)
ACCEPTED = Acceptance(
    verdict="passed",
    message="Fine.",
    warm=False,
    rows=[Row(name="single", status="exercised", load=LOAD)],
    correctness="passed",
    answers=[],
    setup=Setup(settings={"model": "m", "revision": None}),
)


def bench(without=(), **changes):
    result = {
        "date": "20260101-120000",
        "endpoint_type": "openai",
        "backend": "openai",
        "model_id": "org/model",
        "tokenizer_id": "org/model",
        "num_prompts": 8,
        "request_rate": "inf",
        "burstiness": 1.0,
        "max_concurrency": 4,
        "duration": 2.0,
        "completed": 8,
        "failed": 0,
        "total_input_tokens": 256,
        "total_output_tokens": 128,
    }
    for metric, mean in ("ttft", 40.0), ("tpot", 10.0), ("itl", 9.0):
        figures = {"mean": mean, "median": mean - 1, "std": 2.0, "p99": 2 * mean}
        result |= {f"{name}_{metric}_ms": value for name, value in figures.items()}
    return {name: value for name, value in (result | changes).items() if name not in without}


def saved(path, *results):
    path.write_text("\n".join(map(json.dumps, results)))
    return path


def test_a_benchmark_is_one_unconfirmed_row(tmp_path):
    result = read_result(saved(tmp_path / "any name", bench()))
    (row,) = result.rows
    assert (row.name, row.status, row.steps, row.load) == ("bench", "unconfirmed", None, LOAD)
    assert (result.verdict, result.correctness) == ("unknown", "unknown")
    assert result.setup.settings == {"model": "org/model"}
    latency = row.latency
    assert row.repeats == [latency]
    assert (latency.request_throughput, latency.output_throughput) == (4, 64)
    assert latency.total_token_throughput == 192
    assert msgspec.structs.astuple(latency.ttft_ms) == (8, 40, 39, 2, None)
    assert msgspec.structs.astuple(latency.itl_ms) == (None, 9, 8, 2, 18)


def test_details_give_the_counts_of_samples_and_the_cause_of_a_failure(tmp_path):
    details = {
        "output_lens": [16] * 6 + [1, 0],
        "itls": [[0.01] * 15] * 6 + [[], [0.01]],
        "errors": [""] * 7 + ["Traceback:\n  x\nClientError: Bearer abcdefghijkl\n"],
    }
    result = read_result(saved(tmp_path / "r.json", bench(completed=7, failed=1, **details)))
    (row,) = result.rows
    assert (result.verdict, row.status) == ("failed", "failed")
    assert row.reason == "1 of 8 requests failed: ClientError: Bearer ***"
    assert (row.latency.tpot_ms.samples, row.latency.itl_ms.samples) == (6, 90)
    assert row.latency.itl_ms.p99 is None


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (
            """Bad Request: {"object":"error","message":"cannot encode 'a zebra': too long"}""",
            "Bad Request: cannot encode …: too long",
        ),
        (
            'Bad Request: {"error":{"message":"Invalid prompt:\\nzebra"}}',
            "Bad Request: Invalid prompt:…",
        ),
        (
            'Unprocessable: {"detail":[{"input":"a zebra"}]}',
            'Unprocessable: {"detail":[{"input":…}]}',
        ),
        ("Traceback:\n  x\nValueError: bad text='zebra\nzebra", "ValueError: bad text=…"),
        ("Internal Server Error", "Internal Server Error"),
    ],
)
def test_a_failures_cause_has_no_prompt(tmp_path, error, cause):
    failed = bench(completed=7, failed=1, errors=[""] * 7 + [error])
    assert read_result(saved(tmp_path / "r.json", failed)).message.endswith(f"failed: {cause}")


def test_an_older_release_has_no_count_of_failures_and_writes_infinity(tmp_path):
    lacking = ("endpoint_type", "failed", "burstiness", "max_concurrency", "std_ttft_ms")
    old = bench(lacking, completed=6, request_rate=math.inf)
    (row,) = read_result(saved(tmp_path / "r.json", old)).rows
    assert (row.status, row.latency.failed, row.latency.ttft_ms.std) == ("failed", 2, None)
    assert (row.load.requests, row.load.rate, row.load.concurrency) == (8, None, None)


def test_the_zeros_of_a_pass_without_samples_are_not_figures(tmp_path):
    zeros = {name: 0 for name in bench() if name.endswith(("_ms", "_tokens"))}
    (row,) = read_result(saved(tmp_path / "r.json", bench(completed=0, failed=8, **zeros))).rows
    assert row.status == "failed"
    assert row.latency.ttft_ms is row.latency.output_throughput is row.load.input_tokens is None


def test_repeats_in_one_file_or_one_folder_are_pooled(tmp_path):
    passes = [[30, 50] * 4, [60, 80] * 4]
    results = [
        bench(mean_ttft_ms=statistics.mean(times), std_ttft_ms=10, total_output_tokens=tokens)
        for times, tokens in zip(passes, (128, 124), strict=True)
    ]
    appended = read_result(saved(tmp_path / "r.json", *results))
    (tmp_path / "many").mkdir()
    for name, result in zip(("a.json", "b.json"), results, strict=True):
        saved(tmp_path / "many" / name, result)
    saved(tmp_path / "many/a.pytorch.json", [])
    assert read_result(tmp_path / "many") == appended
    (row,) = appended.rows
    assert [repeat.ttft_ms.mean for repeat in row.repeats] == [40, 70]
    pooled = (16, 55, None, pytest.approx(statistics.pstdev(passes[0] + passes[1])), None)
    assert msgspec.structs.astuple(row.latency.ttft_ms) == pooled


def test_notes_and_a_log_do_not_hide_a_folders_benchmarks_but_a_trace_does(tmp_path):
    saved(tmp_path / "a.json", bench())
    (tmp_path / "diff.md").write_text("### gpuprobe diff")
    shutil.copy(real_trace("logs/vllm-0.27-tp2.log"), tmp_path / "server.log")
    result = read_result(tmp_path)
    assert result.rows[0].latency.tpot_ms.mean == 10
    assert result.caveats[0].endswith("results: diff.md, server.log.")
    (tmp_path / "trace.json").write_text('{"schemaVersion": 1, "traceEvents": []}')
    assert read_result(tmp_path) is None


def test_diff_does_not_point_to_itself_for_a_folder_of_results(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(msgspec.json.encode(ACCEPTED))
    result = run("diff", tmp_path, tmp_path / "a")
    assert (result.returncode, "name one result" in unwrapped(result.stderr)) == (2, True)


def test_a_sweep_has_a_row_for_each_load(tmp_path):
    sweep = [bench(request_rate=rate) for rate in (0.5, "inf", 0.5)]
    rows = read_result(saved(tmp_path / "r.json", *sweep)).rows
    assert [(r.name, len(r.repeats)) for r in rows] == [
        ("bench rate=0.5", 2),
        ("bench rate=inf", 1),
    ]
    with pytest.raises(InputError, match="several models"):
        read_result(saved(tmp_path / "r.json", bench(), bench(model_id="other")))


def test_sglang_does_not_say_how_many_failed(tmp_path):
    lacking = ("date", "endpoint_type", "model_id", "tokenizer_id", "num_prompts", "failed")
    info = {"model_path": "org/model", "api_key": "hunter2-hunter2", "version": "0.5.23"}
    line = bench(lacking, sharegpt_output_len=None, request_rate=math.inf, server_info=info)
    result = read_result(saved(tmp_path / "r.jsonl", line))
    assert (result.rows[0].load, result.rows[0].latency.failed) == (LOAD, None)
    assert "may have failed" in result.caveats[0]
    assert result.setup.settings["model"] == "org/model"
    assert b"hunter2" not in msgspec.json.encode(result)


def test_the_fields_are_those_that_the_engines_write():
    sources = {"vllm-0.35": "vllm/benchmarks/serve.py", "sglang": "sglang/benchmark/serving.py"}
    text = "".join(
        next(real_part(part).glob(f"lib/*/site-packages/{file}")).read_text()
        for part, file in sources.items()
    )
    written = set(re.findall(r'"(\w+)": |result_json\["(\w+)"\] =', text))
    assert set(Benchmark.__struct_fields__) <= {name for pair in written for name in pair}


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
    ],
)
def test_an_acceptance_is_read_under_any_name(tmp_path, encode):
    (tmp_path / "baseline").write_bytes(encode(msgspec.json.encode(ACCEPTED).decode()))
    assert read_result(tmp_path / "baseline") == ACCEPTED


def test_the_result_in_a_run_folder_is_part_of_it(tmp_path):
    create_run_folder(tmp_path, describe_run(["true"], "sampled", None))
    assert read_result(tmp_path) is None
    (tmp_path / RESULT).write_bytes(msgspec.json.encode(ACCEPTED))
    assert read_result(tmp_path) == ACCEPTED
    (tmp_path / RESULT).write_text("")
    assert is_input(tmp_path / RESULT, [tmp_path])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "cut off or damaged at line 1; copy it again"),
        (lambda text: text[:5], "cut off"),
        (lambda text: "", "empty"),
        (lambda text: "[]", "not one result"),
        (lambda text: text.replace('"schema":1', '"schema":2'), "schema 2.*upgrade gpuprobe"),
        (lambda text: text.replace('"exercised"', "3"), r"damaged.*rows\[0\].status"),
    ],
)
def test_a_bad_acceptance_is_refused(tmp_path, change, message):
    (tmp_path / RESULT).write_text(change(msgspec.json.encode(ACCEPTED).decode()))
    for path in tmp_path, tmp_path / RESULT:
        with pytest.raises(InputError, match=message):
            read_result(path)


@pytest.mark.parametrize(
    "second",
    [
        json.dumps(bench())[:150],
        "7",
        *(json.dumps(bench(duration=value)) for value in (0, -1, "long", None, math.nan)),
        json.dumps(bench(mean_itl_ms=math.inf)),
    ],
)
def test_a_bad_benchmark_names_its_line(tmp_path, second):
    (tmp_path / "r.json").write_text(f"{json.dumps(bench())}\n{second}")
    with pytest.raises(InputError, match="line 2"):
        read_result(tmp_path / "r.json")


def test_steps_that_cannot_be_are_refused(tmp_path):
    document = msgspec.to_builtins(acceptance())
    document["rows"][0]["steps"]["tallies"] = [[0, 1, 1, "full", 0]]
    with pytest.raises(InputError, match=r"damaged.*tallies"):
        read_result(saved(tmp_path / RESULT, document))


def test_other_inputs_are_left_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.write(b'{"schemaVersion": 1, "request_rate": 1, "tokenizer_id": 1, "traceEvents": [')
        file.truncate(1 << 40)
    assert read_result(tmp_path / "huge.json") is None
    assert read_result(tmp_path / "missing") is None
    (tmp_path / "huge.json").unlink()
    assert read_result(tmp_path) is None


def test_commands_that_need_a_trace_point_to_diff(tmp_path):
    file = saved(tmp_path / "r.json", bench())
    result = run("report", file)
    assert result.returncode == 2
    assert re.search("serving benchmark.*gpuprobe diff", unwrapped(result.stderr))
    assert is_input(file, [tmp_path])
    file.write_bytes(msgspec.json.encode(ACCEPTED))
    for path in file, tmp_path:
        with pytest.raises(ResultFileError, match="gpuprobe accept"):
            read_inputs([path])
