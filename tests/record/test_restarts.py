"""`record` on the folder of a run that has ended, and on a full disk."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from gpuprobe.model.manifest import describe_run, read_manifest
from gpuprobe.record.claim import Claim
from gpuprobe.record.side_file import is_being_written
from tests.support.common import (
    GPUPROBE,
    as_json,
    column,
    in_own_namespaces,
    python,
    run,
    steps_of,
)
from tests.support.live_servers import puppet_fixture, until, watch_fixture  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def serve(puppet, folder):
    return lambda: puppet(before=[*GPUPROBE, "record", "-o", folder, "--nvml-interval", "0", "--"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_surveyed(folder):
    """`env` leaves a process that adds the topology to the manifest, a part at a time."""
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return any(str(folder) in command for command in commands)


def assert_refused(folder, words):
    result = run("record", "-o", folder, "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr and "choose a new name with -o" in result.stderr


def test_a_new_start_is_added_and_the_earlier_ones_are_remembered(folder):
    commands = [["sh", "-c", f"printf 'start {code}'; exit {code}"] for code in (3, 4, 5)]
    assert [run("record", "-o", folder, *command).returncode for command in commands] == [3, 4, 5]
    manifest = read_manifest(folder)
    starts = [*manifest.earlier_starts, manifest]
    assert [(s.start, s.command, s.exit_code) for s in starts] == [
        (number + 1, command, number + 3) for number, command in enumerate(commands)
    ]
    assert all(start.started <= start.ended for start in starts)
    assert (folder / "output.log").read_text().splitlines() == [
        *("start 3", "gpuprobe: start 2 of this run begins here"),
        *("start 4", "gpuprobe: start 3 of this run begins here", "start 5"),
    ]


def test_only_the_latest_start_is_reported_even_if_it_took_no_step(record):
    program = "for _ in range({}):\n with step('decode', requests={}): gpu.kernel()"
    record(program.format(5, 1))
    folder = record(program.format(3, 2))
    assert column(steps_of(folder), "requests") == [2] * 3
    assert "started 2 times" in " ".join(as_json("report", folder)["caveats"])
    record(["true"])
    assert as_json("verify", folder)["verdict"] == "unknown"
    assert as_json("status", folder)["ranks"] == []


def test_a_folder_of_the_last_release_from_a_container_that_died(folder):
    (folder / "processes").mkdir(parents=True)
    old = {"schema": 1, "gpuprobe": "0.1.0", "command": ["vllm"], "timing": "off", "step": None}
    old |= {"host": "0c1d2e3f", "environment": {}, "started": "2026-01-01T00:00:00+00:00"}
    (folder / "manifest.json").write_text(json.dumps(old | {"ended": None, "exit_code": None}))
    assert run("record", "-o", folder, "true").returncode == 0
    (earlier,) = read_manifest(folder).earlier_starts
    assert (earlier.command, earlier.host, earlier.exit_code) == (["vllm"], "0c1d2e3f", None)


@pytest.mark.slow
def test_a_live_run_is_refused_until_its_server_has_ended_too(serve, folder):
    server = serve()
    assert_refused(folder, "another `record` is using it")
    os.kill(server.process.pid, signal.SIGKILL)
    assert_refused(folder, f"process {server.pid} ")
    until(lambda: is_being_written(folder / "output.log"))
    hidden = [*in_own_namespaces("--pid", "--fork", "--mount-proc"), *GPUPROBE]
    result = subprocess.run([*hidden, "record", "-o", folder, "true"], capture_output=True)
    assert result.returncode == 2 and b"output is still open" in result.stderr
    server.kill()
    assert run("record", "-o", folder, "true").returncode == 0


@pytest.mark.slow
def test_a_worker_that_outlives_the_command_keeps_the_folder(puppet, folder):
    run("record", "-o", folder, "true")
    worker = puppet()
    worker(f"kept.append(open({str(folder / 'processes/1-1.gprec')!r}, 'w'))")
    worker("os.lockf(kept[0].fileno(), os.F_LOCK, 1)")
    assert_refused(folder, "still records into processes/1-1.gprec")


@pytest.mark.slow
def test_a_stray_child_neither_keeps_the_folder_nor_writes_into_the_next_start(folder, tmp_path):
    os.mkfifo(cue := tmp_path / "cue")
    first = [*GPUPROBE, "record", "-o", folder, "sh", "-c", f"cat {cue} & echo first"]
    with subprocess.Popen(first, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as old:
        assert old.wait(60) == 0
        assert run("record", "-o", folder, "echo", "second").returncode == 0
        cue.write_text("stray\n")
        assert old.stdout.read() == b"first\nstray\n"
    assert (folder / "output.log").read_text().splitlines()[::2] == ["first", "second"]
    assert "stray" not in (folder / "output.log").read_text()


@pytest.mark.parametrize("kind", ["file", "foreign", "env", "accept"])
def test_what_record_did_not_make_is_left_as_it_is(folder, tmp_path, kind):
    if kind == "file":
        folder.write_text("mine")
    elif kind == "foreign":
        folder.mkdir()
        (folder / "manifest.json").write_text('{"name": "an app"}')
    elif kind == "env":
        run("env", "-o", folder)
        until(lambda: not is_surveyed(folder))
    else:
        run("record", "-o", folder, "true")
        (folder / "accept.json").write_text("{}")
    before = contents(tmp_path)
    assert_refused(folder, "never overwritten")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.slow
def test_of_racing_starts_one_wins(folder, earlier):
    if earlier:
        run("record", "-o", folder, "true")
    command = [*GPUPROBE, "record", "-o", folder, "cat"]
    racers = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(4)]
    until(lambda: sum(racer.poll() is None for racer in racers) <= 1)
    for racer in racers:
        racer.communicate()
    assert sorted(racer.returncode for racer in racers) == [0, 2, 2, 2]
    assert read_manifest(folder).start == earlier + 1


@pytest.mark.parametrize(("content", "code"), [(None, 127), (b"\0no program", 126)])
def test_a_command_that_cannot_start_changes_nothing(folder, tmp_path, content, code):
    run("record", "-o", folder, "echo", "first")
    (folder / "nsys").mkdir()
    (folder / "nsys/capture.nsys-rep").write_text("first")
    before, program = contents(folder), tmp_path / "program"
    if content:
        program.write_bytes(content)
        program.chmod(0o700)
    assert run("record", "-o", folder, "--nvml-interval", "0", program).returncode == code
    # The survey of the host may have had time to finish.
    assert contents(folder).items() >= before.items()


def test_a_restart_loop_keeps_a_bounded_history_and_few_captures(folder):
    for _ in range(300):
        manifest = describe_run(["vllm", "serve", "m" * 200], "sampled", None)
        manifest.ended = manifest.started
        (claim := Claim(folder, manifest, share=100_000)).release()
        (folder / "nsys").mkdir()
        if manifest.start <= 5:
            (folder / "nsys/capture.nsys-rep").touch()
    numbers = [start.start for start in read_manifest(folder).earlier_starts]
    assert numbers[0] == 1 and numbers[-20:] == list(range(280, 300))
    assert (folder / "manifest.json").stat().st_size < claim.history_bytes / 2 + 1000
    captures = {path.name for path in folder.glob("nsys-*")}
    assert captures == {"nsys-start-4", "nsys-start-5", "nsys-start-299"}


def test_each_start_under_nsys_has_its_own_capture(nsys, folder):
    for _ in range(2):
        result = run("record", "-o", folder, "--nsys", "--nsys-steps", "0", "true", env=nsys)
        assert result.returncode == 0, result.stderr
    assert {path.parent.name for path in folder.glob("*/capture.sqlite")} == {
        "nsys",
        "nsys-start-1",
    }


def test_the_last_starts_ending_is_never_the_next_ones(serve, watch, folder, tmp_path):
    first = serve()
    first("come_up(), be_rank(0), crash(), os._exit(1)")
    first.process.wait()
    look = watch(folder)
    assert (look().phase, look().exit_code) == ("failed", 1)

    # It has the command line of a `record` that is still importing.
    slow = [*python("input()"), "/bin/gpuprobe", "record", "--timing", "off", "-o", "run", "--"]
    with subprocess.Popen(slow, stdin=subprocess.PIPE, cwd=tmp_path) as starting:
        until(lambda: look().summary == "It is being restarted.")
        assert watch(folder)().phase == "unknown"
        starting.communicate(b"\n")

    second = serve()
    for status in (look(), watch(folder)()):
        assert (status.phase, status.exit_code, status.ranks) == ("starting", None, [])
    second("come_up()")
    assert until(lambda: (status := look()).takes_requests and status).failure is None


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.slow_after_first
def test_on_a_full_disk_the_server_runs_unrecorded_and_the_name_works_later(tmp_path, earlier):
    script = f"""mount -t tmpfs -o size=1m none "$0" && cd "$0" || exit
        {'"$@" record -o run true 2>/dev/null' * earlier}
        cat /dev/zero >filler 2>/dev/null
        "$@" record -o run sh -c 'echo "served$GPUPROBE_RUN"; exit 7'; echo $?
        rm filler; "$@" record -o run true 2>/dev/null; cat run/manifest.json"""
    command = [*in_own_namespaces("--mount"), "sh", "-c", script, tmp_path, *GPUPROBE]
    result = subprocess.run(command, capture_output=True, text=True)
    served, code, manifest = result.stdout.split("\n", 2)
    assert (served, code, json.loads(manifest)["start"]) == ("served", "7", earlier + 1)
    assert "No space left on device), so the command runs unrecorded" in result.stderr


def test_status_of_the_folder_finds_a_server_that_runs_unrecorded(puppet, watch, folder):
    run("record", "-o", folder, "false")
    look = watch(folder)
    assert look().phase == "failed"
    puppet(env={"GPUPROBE_UNRECORDED_RUN": str(folder)})("come_up()")
    status = until(lambda: (found := look()).takes_requests and found)
    assert "It is not being recorded" in " ".join(status.caveats)
