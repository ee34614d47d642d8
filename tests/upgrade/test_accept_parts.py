"""The parts of `gpuprobe accept`, in this process."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest

from gpuprobe.analysis.setup import Setup
from gpuprobe.upgrade.accept.checks import why_degenerate
from gpuprobe.upgrade.accept.client import Endpoint, Key
from gpuprobe.upgrade.accept.conclusion import Course, conclude
from gpuprobe.upgrade.accept.options import Options
from gpuprobe.upgrade.accept.passes import Pass, pooled, send_pass
from gpuprobe.upgrade.accept.questions import BUILT_IN, Question, read_questions
from gpuprobe.upgrade.accept.trial import Trial
from gpuprobe.upgrade.accept.workloads import Limits, arrival_times, plan_loads, token_prompts
from gpuprobe.upgrade.results.agreement import compare_answers
from gpuprobe.upgrade.results.latency import Timed, measure
from gpuprobe.upgrade.results.result import Answer
from gpuprobe.util.errors import GpuprobeError, InputError
from tests.support.commands import invoke
from tests.support.programs.mock_server import RIGHT_ANSWERS, serving

NO_LIMITS = Limits(None, None, None)


def test_latency_follows_the_definitions_of_vllm_bench_serve():
    # The second has five tokens in three chunks, as under speculation. The third has no TPOT.
    requests = [
        Timed(1.0, [1.1, 1.2, 1.4], 10, 3),
        Timed(1.0, [1.3, 1.4, 1.5], 20, 5),
        Timed(2.0, [2.2], 30, 1),
    ]
    found = measure(requests, failed=1, duration_s=2)
    assert (found.completed, found.failed, found.request_throughput) == (3, 1, 1.5)
    assert (found.output_throughput, found.total_token_throughput) == (4.5, 34.5)
    assert (found.ttft_ms.samples, found.ttft_ms.median) == (3, pytest.approx(200))
    assert (found.itl_ms.samples, found.itl_ms.mean) == (4, pytest.approx(125))
    tpot = found.tpot_ms
    assert (tpot.samples, tpot.mean, tpot.std, tpot.p99) == pytest.approx((2, 100, 50, None))
    assert measure([], 2, 1).output_throughput is None


def send(server):
    load = plan_loads(Options(output_tokens=5), NO_LIMITS)[0]["single"]
    return asyncio.run(send_pass(Endpoint(server.url, None, 60), "mock", load, [[1], [2]]))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cut", "the connection broke"),
        ("end", "ended at chunk 2, before [DONE]"),
        ("garble", "malformed chunk"),
        ("abort", "finish_reason abort"),
    ],
)
def test_a_broken_stream_is_a_failure_and_ends_the_pass(fault, reason):
    with serving(fault=fault) as server:
        sent = send(server)
    assert not sent.requests and len(sent.errors) == 1 and reason in str(sent.errors[0])


def test_a_redirect_is_not_followed():
    with serving() as elsewhere, serving(redirect=elsewhere.url) as server:
        assert "redirects are not followed" in str(send(server).errors[0])
    assert not elsewhere.received


def test_tokens_that_the_server_does_not_count_are_not_guessed():
    with serving(usage=False) as server:
        found = pooled([send(server)])
    assert found.itl_ms.samples == 8 and found.tpot_ms is found.output_throughput is None


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (NO_LIMITS, (256, 128, 16)),
        (Limits(256, 8, None), (166, 82, 8)),
        (Limits(4096, 4, None, replicas=2), (256, 128, 8)),
        (Limits(4096, 256, 2000), (256, 128, 5)),
        (Limits(4096, 1, None), (256, 128, 2)),
    ],
)
def test_loads_are_fitted_to_the_server(limits, expected):
    loads, notes = plan_loads(Options(), limits)
    batch = loads["batch"]
    assert (batch.input_tokens, batch.output_tokens, batch.concurrency) == expected
    assert bool(notes) == (limits != NO_LIMITS)


def test_prompts_and_arrivals_follow_the_seed():
    assert token_prompts(1, 3, 9, False) == token_prompts(1, 3, 9, False)
    assert token_prompts(1, 3, 9, False) != token_prompts(2, 3, 9, False)
    load = plan_loads(Options(rate=8), NO_LIMITS)[0]["mixed"]
    times = arrival_times(load)
    assert times == sorted(arrival_times(load)) and times[-1] == pytest.approx(32 / 8)
    assert load.stagger_tokens is None


def asked(*questions, setup=None, **behaviour):
    options = Options(workloads=(), questions=questions or None)
    trial = Trial(options, None, False, SimpleNamespace(check=lambda: None), print)
    with serving(**behaviour) as server:
        trial.run(Endpoint(server.url, None, 60), setup or Setup())
    return trial


def verdicts(trial):
    return {name: answer.verdict for name, answer in trial.answers.items()}


def test_prompts_stay_within_a_small_vocabulary():
    options = Options(workloads=("single",), repeats=1, output_tokens=2, long_context=True)
    trial = Trial(options, None, True, SimpleNamespace(check=lambda: None), print)
    with serving() as server:
        trial.run(Endpoint(server.url, None, 60), Setup(settings={"vocab_size": 320}))
    prompts = [body["prompt"] for body in server.received if isinstance(body.get("prompt"), list)]
    assert len(prompts) == 5 and max(map(max, prompts)) == 319


@pytest.mark.parametrize(("busy_s", "is_warned"), [(0.9, True), (0.5, False)])
def test_latency_that_may_be_the_client_s_own_is_said_to_be(busy_s, is_warned):
    options = Options(workloads=("single",), repeats=1, output_tokens=2)
    trial = Trial(options, None, True, None, print)
    trial.workloads["single"].repeats = [Pass([Timed(0, [0.5, 1], 256, 2)], [], 1, busy_s)]
    caveats = conclude(trial, None, options, Course(True, None, None, False, "none")).caveats
    assert any("client was busy for 90% of single" in line for line in caveats) == is_warned


def test_one_odd_answer_is_in_doubt_and_a_model_that_misses_most_fails():
    odd = verdicts(asked(answers=RIGHT_ANSWERS | {"May,": " and so on"}))
    assert odd.pop("months") == "unknown" and set(odd.values()) == {"passed"}
    assert set(verdicts(asked(answers={})).values()) == {"failed"}
    assert verdicts(asked(answers=RIGHT_ANSWERS | {"May,": "!" * 24}))["months"] == "failed"


def test_what_a_server_cannot_be_asked_is_never_passed():
    refusal = "Tokenizer not available when `skip_tokenizer_init=True`"
    no_tokenizer = asked(refusals={'"prompt": "|messages': refusal})
    assert verdicts(no_tokenizer) == {"token-ids": "unknown"}
    for setup in (
        Setup(command=["vllm", "serve", "--load-format=dummy"]),
        Setup(arguments={"load_config.load_format": "dummy"}),
    ):
        assert set(verdicts(asked(setup=setup)).values()) == {"unknown"}
    base_model = asked(refusals={"messages": "you must provide a chat template"})
    assert "chat" not in base_model.answers and "chat was not checked" in base_model.caveats[0]
    assert verdicts(asked(refusals={"messages": "it broke"}))["chat"] == "failed"


def test_answers_are_still_checked_where_log_probabilities_are_refused():
    trial = asked(refusals={"logprobs": "Requested sample logprobs of 5, above the allowed 0"})
    assert set(verdicts(trial).values()) == {"passed"} and "near tie" in trial.caveats[0]
    assert asked().answers["chat"].alternatives[2] == {" Paris.": -0.1, "other": -3.0}


def call(arguments):
    return {"message": {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}}


@pytest.mark.parametrize(
    ("check", "choice", "reason"),
    [
        ({"contains": ["a", "b"]}, {"text": "a b"}, None),
        ({"contains": ["a", "z"]}, {"text": "a b"}, "it lacks 'z'"),
        ({"matches": r"^\d+$"}, {"text": "12a"}, "does not match"),
        ({"parses_as": "json"}, {"text": ' {"a": 1}'}, None),
        ({"parses_as": "json"}, {"text": "NaN"}, "not JSON"),
        ({"parses_as": "json"}, {"text": "```json\n{}\n```"}, "code fence"),
        ({"parses_as": "number"}, {"text": " -1.5\n"}, None),
        ({"parses_as": "number"}, {"text": "four"}, "not a number"),
        ({"parses_as": "tool_call"}, {"text": None} | call("{}"), None),
        ({"parses_as": "tool_call"}, call("{"), "arguments are not JSON"),
        ({"parses_as": "tool_call"}, {}, "calls no tool"),
        ({}, {"text": " \n"}, "empty"),
        ({}, {"text": None, "message": {"reasoning": "Hm"}}, "still reasoning"),
        ({}, {"finish_reason": "abort"}, "cut it short"),
        ({}, {"logprobs": {"tokens": ["a"], "top_logprobs": [{"a": float("nan")}]}}, "NaN"),
        ({}, {"text": 7}, "not the OpenAI API's"),
    ],
)
def test_the_user_s_checks(check, choice, reason):
    answer = asked(Question(name="q", prompt="?", **check), choice=choice).answers["q"]
    assert answer.verdict == ("failed" if reason else "passed")
    assert reason is None or reason in answer.reason


def test_degenerate_text_is_told_from_text_that_has_a_pattern():
    for text in ("!" * 24, "Sure," + " the" * 20, "ab\ufffd\ufffd\ufffd\0"):
        assert why_degenerate(text, was_cut=True)
    for text in (" 9, 10, 11, 12, 13, 14, 15, 16", " Paris." + " It is in France." * 3, "é\ufffd"):
        assert not why_degenerate(text, was_cut=True)
    assert not why_degenerate("0" * 30, was_cut=False)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "truncated"),
        (b'["a"]', "Expected `object`"),
        (b'{"prompt": "a", "contain": "b"}', "unknown field `contain`"),
        (b'{"contains": "b"}', "either `prompt` or `messages`"),
        (b'{"prompt": "a", "contains": "b", "contains": "c"}', "given twice"),
        (b'{"prompt": "a", "contains": ""}', "length >= 1"),
        (b'{"prompt": "a", "matches": "("}', "not a regular expression"),
        (b'{"prompt": "a", "body": {"stream": true}}', "`stream` cannot be set"),
        (b'{"prompt": "a", "name": "first"}', "an earlier line has the same name"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
    ],
)
def test_a_malformed_request_names_its_line(tmp_path, line, cause):
    (path := tmp_path / "requests.jsonl").write_bytes(
        b'{"name": "first", "prompt": "a"}\n\n' + line
    )
    with pytest.raises(InputError, match=f"line 3: .*{re.escape(cause)}"):
        read_questions(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requests_are_read_as_windows_saves_them(tmp_path, encoding):
    line = json.dumps({"prompt": "é\u2028", "contains": "b"}, ensure_ascii=False)
    (path := tmp_path / "requests.jsonl").write_text(f"{line}\r\n\r\n{line}\r\n", encoding)
    found = [(question.name, question.prompt) for question in read_questions(path)]
    assert found == [("line 1", "é\u2028"), ("line 3", "é\u2028")]


def said(tokens, tops=None, **fields):
    """`tops` are the alternatives at the last token."""
    alternatives = tops and [*[{}] * (len(tokens) - 1), tops]
    known = {"name": "q", "request": "r", "verdict": "passed", "text": "".join(tokens)}
    return Answer(**known | {"tokens": tokens, "alternatives": alternatives} | fields)


LONG = [f" {n}" for n in range(20)]
TIE, CLEAR = {" a": -0.7, " b": -0.8}, {" a": -0.01, " b": -6.0}
B_CLEAR = {" b": -0.01, " a": -6.0}


@pytest.mark.parametrize(
    ("old", "new", "outcome", "index"),
    [
        (said(["ab"]), said(["a", "b"]), "same", None),
        (said([" a"], TIE), said([" b"], {" b": -0.7, " a": -0.75}), "noise", 0),
        (said([" a"], CLEAR), said([" b"], B_CLEAR), "differs", 0),
        (said([" a"], TIE), said([" b"], B_CLEAR), "differs", 0),
        (said([" a"], TIE), said([" y"], {" y": -9.0, " z": -9.1}), "differs", 0),
        (said([" a"]), said([" b"]), "differs", 0),
        (said([*LONG, " a"]), said([*LONG, " b"]), "noise", 20),
        (said([*LONG, " a"], {" a": -0.3, " b": -1.5}), said([*LONG, " b"]), "noise", 20),
        (said([*LONG, " a"], CLEAR), said([*LONG, " b"], B_CLEAR), "differs", 20),
        (said([*LONG, " a"]), said([*LONG, "!!"], verdict="failed"), "differs", 20),
        (said([" x", " a"], CLEAR), said([" x"]), "differs", 1),
        (said([" x", " a"]), said([], text=" x b"), "differs", 1),
        (said([" a"], text=""), said([" b"], text="", random_weights=True), "not-compared", 0),
        (said([" a"]), said([" a"], request="another"), "not-compared", None),
        (said([" a"]), said([" b"], greedy=False), "not-compared", None),
        (said([], text=""), said([], text=""), "not-compared", None),
    ],
)
def test_noise_is_told_from_another_answer(old, new, outcome, index):
    (found,) = compare_answers([old], [new])
    assert (found.outcome, found.first_difference) == (outcome, index)


def test_the_built_in_requests_stay_comparable_with_kept_baselines():
    assert [question.digest[:4] for question in BUILT_IN] == [
        "cc95",
        "7f72",
        "a919",
        "af5e",
        "f21e",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no server was given"),
        (["no-such-program"], "cannot run no-such-program"),
        (["--url", "ftp://127.0.0.1"], "give the server's address"),
        (["--url", "http://me:hunter22@127.0.0.1"], "give the address alone"),
        (["--url", "127.0.0.1", "vllm", "serve"], "leave out --url"),
        (["--url", "127.0.0.1", "tests"], "not a run folder"),
        (["--workload", "huge", "true"], "give one of single"),
        (["--rate", "nan", "true"], "above 0"),
        (["--require", "decode", "true"], "write KIND=PATH"),
        (["--baseline", "no-such-file", "true"], "no such file"),
        (["--baseline", __file__, "true"], "holds no answers"),
        (["--requests", "no-such-file", "true"], "no such file"),
        (["-o", __file__, "true"], "never overwritten"),
    ],
)
def test_bad_usage_starts_and_creates_nothing(tmp_path, arguments, message):
    with pytest.raises(GpuprobeError, match=message) as raised:
        invoke("accept", "-o", tmp_path / "new", *arguments)
    assert raised.value.exit_code == 2 and "hunter22" not in str(raised.value)
    assert not (tmp_path / "new").exists()


def test_a_key_that_no_header_can_hold_is_refused_without_being_shown():
    with pytest.raises(GpuprobeError, match="VLLM_API_KEY has characters") as raised:
        Key.find({"VLLM_API_KEY": "sécret\nx"}, starts_server=True)
    assert "cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("variable", "to_a_url", "to_our_own_server"),
    [
        ("GPUPROBE_API_KEY", True, True),
        ("VLLM_API_KEY", False, True),
        ("OPENAI_API_KEY", False, False),
    ],
)
def test_a_key_is_sent_only_where_it_was_meant_to_go(variable, to_a_url, to_our_own_server):
    found = [Key.find({variable: "made-up"}, starts_server) for starts_server in (False, True)]
    assert list(map(bool, found)) == [to_a_url, to_our_own_server]
