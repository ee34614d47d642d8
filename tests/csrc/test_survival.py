"""Kills, forks, threads and clocks: the program is unharmed, and every finished step is there."""

import json
import os
import shutil
import subprocess
import sys
import time
from datetime import datetime

import pytest

from gpuprobe.readers import read_inputs
from tests.standin import bare
from tests.standin.build import compile_library
from tests.support.common import (
    GPUPROBE,
    PRELUDE,
    ROOT,
    analysed,
    as_json,
    column,
    in_own_namespaces,
    python,
    run,
    steps_of,
)
from tests.support.recordings import caveats, decode_loop, timed_indexes


def assert_whole_steps(rank):
    steps = rank.steps
    assert steps["requests"].tolist() == list(range(1, len(steps["index"]) + 1))
    for name, count in (
        ("graph_launches", 1),
        ("kernel_launches", 3),
        ("draft_kernel_launches", 2),
    ):
        assert (steps[name] == count).all()


@pytest.mark.slow
def test_sigkill_at_200_random_points_loses_no_completed_step(record):
    folder = record([sys.executable, "-m", "tests.support.programs.killed_workers", 200])
    completed = {int(pid): steps for pid, steps in json.loads(record.result.stdout).items()}
    analysis = analysed(folder)
    found = {rank.process.pid: len(rank.steps["index"]) for rank in analysis.ranks}
    assert len(completed) == 200 and max(completed.values()) > 300
    # The kill may fall between the end of a step and the worker's note of it.
    assert {found.get(pid, 0) - steps for pid, steps in completed.items()} <= {0, 1}
    for rank in analysis.ranks:
        assert_whole_steps(rank)
    assert "damaged" not in " ".join(analysis.trace.caveats)


@pytest.mark.parametrize("timing", ["sampled", "full"])
@pytest.mark.slow
def test_a_run_can_be_read_while_it_is_written(standin, tmp_path, timing):
    program = python("""
        import select, sys
        from tests.support.programs.killed_workers import endless_steps
        for done in endless_steps():
            if done == 1:
                print("serving", flush=True)
            if select.select([sys.stdin], [], [], 0.0001)[0]:
                break
        """)
    command = [*GPUPROBE, "record", "-o", tmp_path, "--timing", timing, "--", *program]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    env = os.environ | {"STANDIN": str(standin)}
    with subprocess.Popen(command, env=env, cwd=ROOT, **pipes) as server:
        assert server.stdout.readline() == b"serving\n"
        seen = [0]
        while len(seen) < 30 or seen[-1] < 2500:
            analysis = analysed(tmp_path)
            assert_whole_steps(analysis.ranks[0])
            assert analysis.trace.caveats == [
                "The run is still being recorded, or `record` was killed."
            ]
            seen.append(len(analysis.ranks[0].steps["index"]))
        assert run("verify", tmp_path).returncode == 0
    assert seen == sorted(seen)
    assert server.returncode == 0


def test_steps_are_still_recorded_after_record_is_killed(standin, tmp_path):
    source = (
        "import os\nfrom gpuprobe import step\nfrom tests.standin.gpu import Gpu\ngpu = Gpu()\n"
    )
    source += f"if True:{decode_loop(2)}os.kill(os.getppid(), 9){decode_loop(30)}print('finished')"
    result = run("record", "-o", tmp_path, *python(source), env={"STANDIN": str(standin)})
    assert (result.returncode, result.stdout) == (-9, "finished\n")
    assert column(steps_of(tmp_path), "path") == ["full"] * 32
    assert (tmp_path / "output.log").read_text() == "finished\n"


def test_a_child_that_execs_inherits_no_descriptor_and_records_for_itself(record):
    folder = record("""
        import subprocess, sys
        child = '''
        import os
        assert not [fd for fd in os.scandir("/proc/self/fd") if "gprec" in os.path.realpath(fd)]
        from gpuprobe import step
        from tests.standin.gpu import Gpu
        gpu = Gpu()
        with step("prefill"):
            gpu.kernel(), gpu.kernel(), gpu.kernel()
        '''
        with step("decode"):
            gpu.kernel()
            subprocess.run([sys.executable, "-c", child], check=True, close_fds=False)
            gpu.kernel()
        """)
    rows = {row["kind"]: row["kernel_launches"] for row in steps_of(folder)}
    assert rows == {"decode": 2, "prefill": 3}


def test_a_reused_pid_gets_a_file_of_its_own(record):
    # By exec, the one way to be given a chosen pid without privilege.
    second = "import gpuprobe\nwith gpuprobe.step('prefill'): pass"
    folder = record(
        decode_loop(3)
        + f"import os, sys; os.execl(sys.executable, sys.executable, '-c', {second!r})"
    )
    first, then = read_inputs([folder]).processes
    assert first.pid == then.pid
    assert column(steps_of(folder), "kind") == ["decode"] * 3 + ["prefill"]


@pytest.mark.parametrize("timing", ["off", "full"])
@pytest.mark.slow
def test_16_threads_launching_at_once_lose_no_count(record, tmp_path, timing):
    # The loops are native and run without the GIL.
    program = python("""
        from concurrent.futures import ThreadPoolExecutor
        from gpuprobe import step
        from tests.standin.bare import attach
        launch = attach().bare_launch
        with ThreadPoolExecutor(16) as threads:
            for _ in range(3):
                with step("decode"):
                    list(threads.map(launch, [9000] * 16, [False] * 16))
        """)
    folder = record(program, "--timing", timing, env=bare.build(tmp_path))
    rows = [(row["kernel_launches"], row["allreduces"]) for row in steps_of(folder)]
    assert rows == [(16 * 9000, 16 * 30 * 43)] * 3


@pytest.mark.slow
def test_a_launch_outside_windows_takes_no_lock_allocation_or_system_call(record, tmp_path):
    audit = compile_library("audit.cpp", tmp_path / "audit.so")
    program = python("""
        import ctypes
        from gpuprobe import step
        from tests.standin.bare import attach
        cupti, found = attach(), (ctypes.c_int64 * 3)()
        def audit():
            ctypes.CDLL(None).audit_launches(cupti.bare_launch, ctypes.c_int64(5000), found)
            print([count > 0 for count in found] if min(found) >= 0 else "no seccomp")
        for index in range(22):
            with step("decode"):
                if index == 21:
                    audit()
        """)
    env = bare.build(tmp_path)
    folder = record(["env", f"LD_PRELOAD={audit}", *program], env=env)
    assert record.result.stdout == "[False, False, False]\n"
    assert steps_of(folder)[21]["kernel_launches"] == 5001

    # The audit can fail: inside a window each launch is stored under a lock.
    shutil.rmtree(folder)
    record(["env", f"LD_PRELOAD={audit}", *program], "--timing", "full", env=env)
    assert record.result.stdout.count("True") > 0


@pytest.mark.parametrize("seconds", [-3600, 3600])
@pytest.mark.slow_after_first
def test_a_stepped_wall_clock_moves_no_launch_and_no_period(record, wall_clock, seconds):
    program = f"""
        import ctypes, time
        for index in range(30):
            with step("decode"):
                for launch in range(index + 1):
                    if (index, launch) == (10, 5):
                        ctypes.CDLL(None).step_wall_clock(ctypes.c_long({seconds}))
                    gpu.kernel(ran=(time.time_ns(), time.time_ns()))
                gpu.driver.standin_wait_for_gpu()
            time.sleep(0.4 * (index == 5))
        """
    folder = record(program, env={"LD_PRELOAD": str(wall_clock), "STANDIN_WALL_CLOCK": "1"})
    rows = steps_of(folder)
    assert column(rows, "kernel_launches") == list(range(1, 31))
    assert all(0 < period < 100e9 for period in column(rows, "period_ns")[:-1])
    timed = timed_indexes(folder)
    assert 10 not in timed and timed[-10:] == list(range(11, 21)), "timing goes on"
    assert all(row["wall_ns"] < 100e9 for row in rows[11:21])
    assert "the wall clock was stepped" in caveats(folder)
    times = [datetime.fromisoformat(time).timestamp() for time in column(rows, "time")]
    assert times[11] - times[10] == pytest.approx(seconds, abs=100), "as the wall clock read"
    assert len(as_json("steps", folder, "--last", "10m")["steps"]) == 30


def test_a_start_after_the_clock_was_set_back_is_still_the_latest(record, wall_clock):
    start = f"""
        import ctypes, sys
        ctypes.CDLL(None).step_wall_clock(ctypes.c_long(int(sys.argv[1])))
        {"; ".join(PRELUDE.splitlines())}
        recorder().facts(rank=0, world_size=1)
        with step("decode", requests=int(sys.argv[2])):
            gpu.kernel()
        """
    both = ["sh", "-c", '"$@" 3600 1 && "$@" 0 2', "sh", *python(start)]
    folder = record(["env", f"LD_PRELOAD={wall_clock}", *both], env={"STANDIN_WALL_CLOCK": "1"})
    (row,) = steps_of(folder)
    assert row["requests"] == 2
    assert datetime.fromisoformat(row["time"]).timestamp() == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize(
    "harm", ["os.truncate(file, 0)", "os.truncate(file, 3000)", "os.remove(file)"]
)
def test_a_recording_that_is_truncated_or_deleted_harms_nothing_and_is_mended(record, harm):
    spoil = f"""import glob, os
        for file in glob.glob(os.environ["GPUPROBE_RUN"] + "/processes/*"): {harm}"""
    folder = record(decode_loop(3000) + spoil + decode_loop(3000))
    report = as_json("report", folder)
    assert (report["verdict"]["verdict"], report["ranks"][0]["steps"]) == ("proven", 6000)
    assert report["synthetic"] and len(report["ranks"][0]["recording"]["graphs"]) == 2


@pytest.mark.slow
def test_the_size_cap_holds_for_the_whole_folder_and_the_recording_goes_on(record):
    steps = """
        import random
        graph = gpu.graph_of(5)
        for _ in range(70_000):
            gpu.advance(random.randrange(10**9))
            with step("decode", requests=random.randrange(4)):
                gpu.replay(graph), gpu.advance(random.randrange(10**9))
        """
    worker = f"{PRELUDE}if True:{steps}print(('x' * 99 + chr(10)) * 2000, end='')"
    program = ["sh", "-c", '"$@" & "$@" && wait $!', "sh", *python(worker)]
    folder = record(program, "--max-size", "1M")
    assert len(record.result.stdout) == 400_000
    assert 700_000 < sum(f.stat().st_size for f in folder.rglob("*") if f.is_file()) <= 1 << 20
    verdict = as_json("verify", folder)
    assert verdict["verdict"] == "proven" and "70,000 of 70,000" in verdict["message"]
    assert "Per-step records are kept from" in " ".join(verdict["caveats"])


@pytest.mark.parametrize("size", ["0", "999K", "big", "-5G", "1e9", "9" * 18 + "T"])
def test_a_bad_size_is_refused_before_the_command_starts(tmp_path, size):
    result = run("record", "-o", tmp_path / "run", "--max-size", size, "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")
    assert "such as 500M" in result.stderr


def on_a_small_disk(standin, tmp_path, source, before=":"):
    """Records onto a file system of 2 MB, and returns the result and a copy of the run."""
    (tmp_path / "disk").mkdir()
    source = "from gpuprobe import step\nfrom tests.standin.gpu import Gpu\n" + source
    script = f"""
        mount -t tmpfs -o size=2m none "$DISK" && {before}
        "$@"; code=$?; cp -r "$DISK/run" "$DISK/../copy"; exit $code"""
    record = [*GPUPROBE, "record", "-o", tmp_path / "disk/run", "--", *python(source)]
    result = subprocess.run(
        [*in_own_namespaces("--mount"), "sh", "-c", script, "sh", *record],
        env=os.environ | {"STANDIN": str(standin), "DISK": str(tmp_path / "disk")},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    return result, tmp_path / "copy"


FILL = "import os; os.system('head -c {} /dev/zero 2>/dev/null >$DISK/filler')"


@pytest.mark.slow
def test_the_recording_leaves_the_last_of_a_disk_to_the_program(standin, tmp_path):
    mine = "print(open(os.environ['DISK'] + '/mine', 'wb', 0).write(bytes(40_000)))"
    loop = decode_loop(40_000).replace("gpu.kernel()", "gpu.advance(os.urandom(1)[0] ** 3)")
    source = f"{FILL.format(1_300_000)}\ngpu = Gpu()\nif True:{loop}{mine}"
    result, folder = on_a_small_disk(standin, tmp_path, source)
    assert (result.returncode, result.stdout) == (0, "40000\n")
    assert len(steps_of(folder)) < 40_000, "single steps made room"


def test_a_disk_that_something_else_fills_harms_nothing(standin, tmp_path):
    fill = FILL.format("9M")
    source = f"gpu = Gpu()\nif True:{decode_loop(30)}{fill}{decode_loop(3000)}print('finished')"
    result, folder = on_a_small_disk(standin, tmp_path, source + "; exit(7)")
    assert (result.returncode, result.stdout) == (7, "finished\n")
    assert column(steps_of(folder)[:30], "path") == ["full"] * 30
    assert run("verify", folder).returncode == 3
    assert "cannot write its file, since the disk was nearly full" in caveats(folder)


def test_no_count_is_lost_once_a_full_disk_has_room_again(standin, tmp_path):
    fill, free = FILL.format("9M"), "os.remove(os.environ['DISK'] + '/filler')"
    source = f"gpu = Gpu()\nif True:{decode_loop(30)}{fill}{decode_loop(5000)}{free}"
    _, folder = on_a_small_disk(standin, tmp_path, source + decode_loop(30))
    assert "5,060 of 5,060 decode steps" in run("verify", folder).stdout


def test_a_folder_that_a_worker_cannot_write_harms_nothing(standin, tmp_path):
    lock = "import os; assert not os.system('mount -o bind,ro $GPUPROBE_RUN $GPUPROBE_RUN')\n"
    source = f"{lock}gpu = Gpu()\nif True:{decode_loop(30)}print('finished')"
    result, folder = on_a_small_disk(standin, tmp_path, source)
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert "is not recorded: cannot write" in result.stderr
    assert as_json("verify", folder)["verdict"] == "unknown"


def test_a_folder_that_record_cannot_write_is_refused_before_the_command_starts(standin, tmp_path):
    result, _ = on_a_small_disk(standin, tmp_path, "print(1)", 'mount -o remount,ro "$DISK"')
    assert (result.returncode, result.stdout) == (2, "")
    assert "choose another folder with -o" in result.stderr


def test_steps_reach_a_full_disk_until_the_ring_has_gone_round(standin, tmp_path):
    kill = "os.kill(os.getpid(), 9)"
    source = f"gpu = Gpu()\nif True:{decode_loop(10)}{FILL.format('9M')}{decode_loop(90)}{kill}"
    _, folder = on_a_small_disk(standin, tmp_path, source)
    assert len(steps_of(folder)) == 100


def test_output_to_a_closed_standard_stream_does_not_land_in_the_recording(record):
    program = decode_loop(10) + "import contextlib, os; os.close(1); os.close(2)"
    write = "with contextlib.suppress(OSError): os.write(1, b'x'), os.write(2, b'y')"
    folder = record(program + decode_loop(5000) + write + decode_loop(5000), "--max-size", "1M")
    assert "10,010 of 10,010" in run("verify", folder).stdout
    assert sum(file.stat().st_size for file in folder.glob("processes/*")) < 1 << 20
