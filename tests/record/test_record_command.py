"""`gpuprobe record` around ordinary programs: it must be as if it were not there."""

import fcntl
import json
import os
import signal
import struct
import subprocess
import sys
import termios
import time
import venv
from contextlib import suppress

import pytest

import gpuprobe
from tests.support.common import GPUPROBE, children_of, python, run, steps_of, unwrapped

COUNT_SIGNALS = python("""
    import os, signal, time
    received = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: received.append(number))
    print("ready", os.isatty(0), os.isatty(1), flush=True)
    while not received:
        time.sleep(0.01)
    time.sleep(1)
    print("received", received, flush=True)
    raise SystemExit(7)
    """)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL} | options
        arguments = [*GPUPROBE, "record", "-o", tmp_path / "run", "--", *command]
        started.append(subprocess.Popen(arguments, text=True, start_new_session=True, **options))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_arguments_streams_and_exit_code_pass_through(tmp_path):
    folder = tmp_path / "my run"
    script = 'cat; printf "%s|" "$@"; echo problem >&2; exit 42'
    arguments = ["sh", "-c", script, "sh", "a b", "$HOME", "--timing", "--", "--api-key", "s3cret"]
    result = run("record", "-o", folder, "--", *arguments, input="typed\n")
    assert result.returncode == 42
    assert result.stdout == "typed\na b|$HOME|--timing|--|--api-key|s3cret|"
    assert "problem\n" in result.stderr
    assert "No process attached" in unwrapped(result.stderr)
    assert result.stderr.endswith(f"Next: gpuprobe report '{folder}'\n")

    log = (folder / "output.log").read_text()
    assert "typed\n" in log and "problem\n" in log
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["command"] == ["sh", "-c", script, "sh", "***", *arguments[5:-1], "***"]
    assert (manifest["exit_code"], manifest["timing"]) == (42, "sampled")
    assert run("verify", folder).returncode == 3


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
@pytest.mark.slow_after_first
def test_closed_streams_do_not_stop_the_command(tmp_path, closed):
    command = [*GPUPROBE, "record", "-o", tmp_path, "sh", "-c", "echo out; exit 5"]
    assert subprocess.call(["sh", "-c", f'"$@" {closed}', "sh", *command]) == 5
    assert (tmp_path / "output.log").read_text() == "out\n"


def test_death_by_signal_is_128_plus_its_number(tmp_path):
    assert run("record", "-o", tmp_path, "sh", "-c", "kill -TERM $$").returncode == 143


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow_after_first
def test_a_signal_arrives_exactly_once(start, send, number):
    process = start(COUNT_SIGNALS)
    assert process.stdout.readline().startswith("ready")
    send(process.pid, number)
    assert process.stdout.readline() == f"received [{int(number)}]\n"
    assert process.wait(30) == 7


def test_a_terminal_stays_a_terminal_and_ctrl_c_arrives_once(start):
    keyboard, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    process = start(
        ["sh", "-c", 'stty size <&1; exec "$@"', "sh", *COUNT_SIGNALS],
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)
    screen = b""
    while b"\n" not in screen.partition(b"ready")[2]:
        screen += os.read(keyboard, 4096)
    os.write(keyboard, b"\x03")
    with suppress(OSError):
        while data := os.read(keyboard, 4096):
            screen += data
    assert process.wait(30) == 7
    for words in (b"33 111\r\n", b"ready True True", b"received [2]\r\n", b"Next: gpuprobe report"):
        assert words in screen


def test_the_command_inherits_our_signal_mask_and_ignored_signals(tmp_path):
    probe = ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]
    plain = subprocess.check_output(["nohup", *probe], text=True, stdin=subprocess.DEVNULL)
    recorded = ["nohup", *GPUPROBE, "record", "-o", tmp_path, "--", *probe]
    assert subprocess.check_output(recorded, text=True, stdin=subprocess.DEVNULL) == plain


def test_the_server_and_its_output_outlive_a_killed_recorder(start):
    process = start(["sh", "-c", "echo ready; sleep 1; echo still here"])
    assert process.stdout.readline() == "ready\n"
    process.kill()
    assert process.stdout.read() == "still here\n"


@pytest.mark.slow
def test_signals_to_every_process_of_a_service_leave_the_output_flowing(start):
    recorder = start(["sh", "-c", "trap '' USR1 QUIT; echo ready; sleep 2; echo still here"])
    assert recorder.stdout.readline() == "ready\n"
    time.sleep(1)  # For the helpers to start.
    for pid in children_of(recorder.pid):
        for number in (signal.SIGUSR1, signal.SIGQUIT):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    assert (recorder.stdout.read(), recorder.wait()) == ("still here\n", 0)


def test_a_signal_during_the_verdict_does_not_replace_the_exit_code(start, tmp_path):
    # Reading a named pipe blocks, which holds the verdict up.
    script = 'mkfifo "$GPUPROBE_RUN/processes/1-1.gprec"; exit 7'
    recorder = start(["sh", "-c", script], stderr=subprocess.PIPE)
    while not (tmp_path / "run/processes/1-1.gprec").exists():
        time.sleep(0.01)
    with (tmp_path / "run/processes/1-1.gprec").open("w"):
        recorder.terminate()
        assert recorder.wait(60) == 7
    assert "no verdict yet: interrupted" in recorder.stderr.read()


def test_a_large_run_is_not_read_before_record_exits(tmp_path):
    script = 'truncate -s 200M "$GPUPROBE_RUN/processes/1-1.gprec"; exit 7'
    result = run("record", "-o", tmp_path, "--", "sh", "-c", script)
    assert result.returncode == 7
    assert "the run is large" in result.stderr and "Next: gpuprobe report" in result.stderr


def test_a_closed_pipe_reaches_the_command(start):
    process = start(["yes"])
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(30) == 128 + signal.SIGPIPE


@pytest.mark.slow
def test_a_child_left_behind_does_not_hold_record_up(start):
    process = start(["sh", "-c", "sleep 300 & echo $!"])
    left_behind = int(process.stdout.readline())
    assert process.wait(60) == 0
    os.kill(left_behind, 0)


def test_a_mistyped_command_leaves_the_name_free(tmp_path):
    result = run("record", "-o", tmp_path / "run", "no-such-program")
    assert result.returncode == 127
    assert "cannot run no-such-program" in result.stderr
    assert run("record", "-o", tmp_path / "run", "true").returncode == 0


@pytest.mark.parametrize("pattern", ["(", "(?i)step"])
def test_a_bad_step_pattern_is_refused_before_the_command_starts(tmp_path, pattern):
    result = run("record", "-o", tmp_path / "run", "--step", pattern, "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")
    assert not (tmp_path / "run").exists()


def test_no_vllm_variable_is_set_and_another_tools_injection_is_kept(tmp_path):
    theirs = {"NVTX_INJECTION64_PATH": "/their/tool.so"}
    result = run("record", "-o", tmp_path, "env", "-0", env=theirs)
    inside = dict(entry.split("=", 1) for entry in result.stdout.split("\0") if entry)
    added = {name for name in inside if inside[name] != os.environ.get(name)}
    assert not [name for name in added if name.startswith("VLLM")]
    assert inside["NVTX_INJECTION64_PATH"] == "/their/tool.so"
    assert "another tool has set NVTX_INJECTION64_PATH" in result.stderr


def test_another_interpreter_runs_its_own_sitecustomize_and_sees_nothing_of_ours(tmp_path):
    venv.create(tmp_path / "bare")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/sitecustomize.py").write_text("MARK = 'theirs ran'")
    source = (
        "import sitecustomize, sys; print(sitecustomize.MARK, sys.path, 'ctypes' in sys.modules)"
    )
    command = [tmp_path / "bare/bin/python", "-c", source]
    env = {"PYTHONPATH": str(tmp_path / "theirs")}
    plain = subprocess.check_output(command, env=os.environ | env, text=True)
    assert plain.startswith("theirs ran")
    assert run("record", "-o", tmp_path / "run", *command, env=env).stdout == plain


def test_step_without_a_recorder_only_runs_its_block():
    with pytest.raises(KeyError), gpuprobe.step("decode", requests=4):
        raise KeyError
    with pytest.warns(UserWarning) as warned, gpuprobe.step("decoding", requests="4"):
        time.sleep(0)
    assert [warning.filename for warning in warned] == [__file__] * 2
    source = (
        "import gpuprobe, sys\nwith gpuprobe.step(): print({'numpy', 'ctypes'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "set()\n"


def test_step_under_the_recorder_nests_decorates_and_survives_exceptions(tmp_path):
    program = python("""
        import contextlib, gpuprobe
        @gpuprobe.step("prefill", requests=2, tokens=30)
        def prefill():
            with gpuprobe.step("decode"):
                pass
        prefill(), prefill()
        with contextlib.suppress(KeyError), gpuprobe.step("decode", requests=4):
            raise KeyError
        """)
    assert run("record", "-o", tmp_path, "--", *program).returncode == 0
    rows = [(row["kind"], row["requests"], row["tokens"]) for row in steps_of(tmp_path)]
    assert rows == [("prefill", 2, 30), ("prefill", 2, 30), ("decode", 4, None)]
