"""A failure is quoted without the prompts in it. The forms are those of the engines' errors."""

import pytest

from tests.support.commands import text_of
from tests.support.common import run, unwrapped
from tests.support.server_logs import (
    CORE,
    SGLANG_READY,
    VLLM_LOADED,
    VLLM_READY,
    VLLM_WARM,
    sglang,
    state_of,
    traceback,
    vllm,
)

PROMPT = 'Jo\'s "zebra" diagnosis is\nzebra fever: tell no one\nValueError: zebra'
IDS = [77701, 77702]
OF_A_WORKER = "RuntimeError: Worker failed with error '{}', please check the stack trace above"


def in_vllm(exception, before="", log=VLLM_READY):
    fatal = f"EngineCore encountered a fatal error.\n{traceback(exception)}"
    return log + (before and vllm(before, CORE, "ERROR", "hf.py")) + vllm(fatal, CORE, "ERROR")


def in_sglang(exception, before=""):
    fatal = sglang(f"Scheduler hit an exception: {traceback(exception)}", "TP0")
    return SGLANG_READY + (before and sglang(before, "TP0")) + fatal


def in_a_script(exception, before=""):
    return in_vllm(exception, before, VLLM_WARM)


QUOTING = [
    (
        f"AssertionError: req=Req(rid=a1, input_ids={IDS}, output_ids={IDS}, self.grammar=None)",
        "AssertionError: req=Req(rid=a1, input_ids=…, output_ids=…, self.grammar=None)",
    ),
    (
        f"AssertionError: Req(rid=a1, input_ids=array('q', {IDS}))",
        "AssertionError: Req(rid=a1, input_ids=…",
    ),
    (
        f"KeyError: RequestOutput(request_id=7, prompt={PROMPT!r}, prompt_token_ids={IDS})",
        "KeyError: RequestOutput(request_id=7, prompt=…, prompt_token_ids=…)",
    ),
    ("ValueError: Bad(text='zebra', n=1)", "ValueError: Bad(text=…, n=1)"),
    (
        f"ValueError: Only string content is supported, but got {PROMPT}.",
        "ValueError: Only string content is supported, but got …",
    ),
    (
        f"ValueError: Tokens not accepted: 5\nAccepted tokens: {IDS}\nKey string: {PROMPT}",
        "ValueError: Tokens not accepted: 5",
    ),
    (
        f"ValueError: json parser could not parse region as JSON.\nContent: {PROMPT!r}",
        "ValueError: json parser could not parse region as JSON.",
    ),
    (f"ValueError: cannot encode {PROMPT!r}: too long", "ValueError: cannot encode …: too long"),
    (f"ValueError: cannot encode '{PROMPT}'", "ValueError: cannot encode …"),
    (f"ValueError: cannot encode {PROMPT * 200!r}", "ValueError: cannot encode …"),
    (f"ValueError: Invalid prompt:\n{PROMPT}", "ValueError: Invalid prompt:…"),
    (f"IndexError: {IDS * 4} is out of range", "IndexError: […] is out of range"),
    ("KeyError: 'zebra@example.com'", "KeyError: …"),
    (
        f"TypeError: {[{'role': 'user', 'content': PROMPT}]}",
        "TypeError: [{'role': 'user', 'content': …}]",
    ),
    ("TypeError: {'content': 'zebra'}", "TypeError: {'content': …}"),
    (OF_A_WORKER.format(f"cannot encode {PROMPT!r}"), OF_A_WORKER.format("cannot encode …")),
    (OF_A_WORKER.format(repr(PROMPT)), OF_A_WORKER.format("…")),
]


@pytest.mark.parametrize("log_of", [in_vllm, in_sglang, in_a_script])
@pytest.mark.parametrize(("exception", "shown"), QUOTING, ids=range(len(QUOTING)))
def test_the_cause_stays_and_the_prompt_goes(log_of, exception, shown):
    failure = state_of(log_of(exception)).failure
    assert failure.message == shown
    assert any(line.endswith(shown) for line in failure.lines)
    assert "zebra" not in str(failure) and "7770" not in str(failure)


@pytest.mark.parametrize("log_of", [in_vllm, in_sglang])
@pytest.mark.parametrize(
    "before",
    [
        f"Invalid JSON in browser tool call, using error placeholder: {PROMPT}",
        f"Hit invalid regex: key_string={PROMPT!r}, e=RuntimeError()",
        f"Unexpected: grammar rejected tokens {IDS} for request 7. Terminating request.",
        f"Grammar accept_token failed for req 7 with token {IDS}: no",
        "Key string: " + "a zebra\n" * 9 + "zebra",
    ],
    ids=range(5),
)
def test_nor_is_it_in_the_lines_before(log_of, before):
    failure = state_of(log_of("KeyError: 3", before)).failure
    assert "zebra" not in str(failure) and "7770" not in str(failure)


@pytest.mark.parametrize("log_of", [in_vllm, in_sglang])
@pytest.mark.parametrize(
    "exception",
    [
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "KeyError: 'chatcmpl-9f2'",
        "RuntimeError: shape '[8, 32, 128]' is invalid for input of size 4096",
        "RuntimeError: Expected torch.Size([1, 8, 32, 128]), but got torch.Size([2, 8, 32, 128])",
        "RuntimeError: CUDA error: an illegal memory access was encountered\nCUDA kernel errors "
        "might be asynchronously reported\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "ValueError: The prompt's length 9000 doesn't fit, num_tokens=9000, prompt_len=9000",
        "FileNotFoundError: [Errno 2] No such file or directory: '/models/a/config.json'",
        OF_A_WORKER.format("CUDA out of memory. Tried to allocate 2.00 GiB."),
        OF_A_WORKER.format("CUDA error: misaligned address\nCUDA kernel errors might be late."),
        OF_A_WORKER.format("'NoneType' object has no attribute 'shape'"),
        "RuntimeError: Failed: Cuda error /csrc/custom_all_reduce.cuh:455 'invalid argument'",
        "RuntimeError: Failed: Assertion error /csrc/deep_ep.cpp:1105 'rows <= most(rank)'",
        "DistBackendError: NCCL error\nLast error:\nCuda failure 2 'out of memory'",
        "CalledProcessError: Command '['/usr/bin/gcc', '-lcuda']' returned non-zero exit status 1.",
        "TypeError: '>=' not supported between instances of 'NoneType' and 'int'",
        "RuntimeError: nvcc failed with error message: out of memory",
    ],
    ids=range(17),
)
def test_an_ordinary_cause_is_whole(log_of, exception):
    failure = state_of(log_of(exception)).failure
    assert failure.message == exception.split("\n")[0]
    assert failure.lines[-1].endswith(exception.split("\n")[-1])


def test_before_there_are_clients_nothing_is_left_out():
    exception = "ValueError: Invalid JSON: 'a b' in [1, 2, 4, 8, 16, 24, 32]"
    assert state_of(in_vllm(exception, log=VLLM_LOADED)).failure.message == exception


@pytest.mark.parametrize("form", ["text", "json", "html"])
def test_a_report_has_none(tmp_path, form):
    (log := tmp_path / "log").write_text(in_sglang(f"ValueError: cannot encode {PROMPT!r}"))
    text_of("report", log, "--format", form, "-o", tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert "cannot encode" in report and "zebra" not in report


def test_an_ascii_terminal_does_not_show_what_is_left_out_as_unknown(tmp_path):
    (log := tmp_path / "log").write_text(in_sglang("ValueError: cannot encode 'a b': too long"))
    shown = run("report", log, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "cannot encode ...: too long" in unwrapped(shown)
