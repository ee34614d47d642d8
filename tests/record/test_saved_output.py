"""output.log keeps its start and its newest part, and `status` stays right and cheap."""

import os
import random
import subprocess

import pytest

from gpuprobe.live.log_saver import SavedLog
from gpuprobe.live.sources.followed_log import FollowedLog
from gpuprobe.live.sources.log_sources import SavedOutput
from gpuprobe.model.manifest import create_run_folder, describe_run
from gpuprobe.readers.logs import ServerLog
from gpuprobe.record import side_file
from gpuprobe.record.relay import Backlog
from tests.support.common import GPUPROBE, in_own_namespaces, real_trace
from tests.support.server_logs import CORE, UP, VLLM_LOADED, state_of, statistics, traceback, vllm

SHARE = 100_000
CRASH = vllm(
    f"EngineCore encountered a fatal error.\n{traceback('ValueError: it broke')}", CORE, "ERROR"
)


def chatter(lines, first=0):
    return "".join(f"chatter {n:07} {'.' * 80}\n" for n in range(first, first + lines))


class Run:
    def __init__(self, folder):
        self.folder, self.path, self.start, self.log = folder, folder / "output.log", 0, None
        self.follower = FollowedLog([SavedOutput(folder)])

    def begin(self, share=SHARE):
        self.start += 1
        manifest = describe_run(["vllm"], "sampled", None)
        manifest.start = self.start
        create_run_folder(self.folder, manifest)
        self.open(share)

    def open(self, share=SHARE):
        if self.log:
            self.log.close()
        self.log = SavedLog(self.path, share, self.start)

    def say(self, text):
        self.log.append(text.encode())

    def state(self):
        """Both for a reader that has followed it and for a new one."""
        state = FollowedLog([SavedOutput(self.folder)]).read().state
        assert self.follower.read().state == state
        return state


@pytest.fixture
def run(tmp_path):
    (run := Run(tmp_path)).begin()
    yield run
    run.log.close()


def test_it_keeps_its_start_and_its_newest_part_and_counts_the_rest(run, monkeypatch):
    sizes, truncate, replace = [], os.ftruncate, os.replace

    def measuring(action):
        def measured(*arguments):
            sizes.append(sum(path.stat().st_size for path in run.folder.glob("*output.log*")))
            return action(*arguments)

        return measured

    monkeypatch.setattr(os, "ftruncate", measuring(truncate))
    monkeypatch.setattr(os, "replace", measuring(replace))
    chance, said = random.Random(0), 0
    while said < 20_000:
        run.say(chatter(count := chance.choice([1, 30, 1500]), said))
        said += count
    assert SHARE / 2 < max(sizes) <= SHARE
    head, _, rest = run.path.read_text().partition("gpuprobe: ")
    note, _, newest = rest.partition("\n")
    everything = chatter(said)
    assert everything.startswith(head) and everything.endswith("\n" + newest)
    assert min(len(head), len(newest)) > SHARE / 8
    left_out = len(everything) - len(head) - len(newest)
    assert note == f"{left_out:,} bytes are left out here, for lack of room"


def test_lines_that_have_been_cut_still_count(run):
    said = ""
    for news, phase in [
        (VLLM_LOADED + chatter(500) + UP, "ready"),
        (statistics(3, second=50), "serving"),
        (statistics(0, second=55), "ready"),
        (CRASH, "failed"),
    ]:
        for text in (news, chatter(3000)):
            run.say(text)
            said += text
            assert run.state() == state_of(said)
        assert run.state().phase == phase
    assert "it broke" in run.state().failure.message and "it broke" not in run.path.read_text()


def test_each_start_keeps_its_start_up_and_never_has_the_last_ones_ending(run):
    for start in range(1, 6):
        assert run.state().phase == "unknown"
        run.say(f"first of {start}\n{VLLM_LOADED}{UP}{chatter(3000)}")
        assert (run.state().phase, run.state().starts) == ("ready", 1)
        assert f"first of {start}\n{VLLM_LOADED}{UP}" in run.path.read_bytes().decode()
        assert run.path.read_text().startswith("first of 1\n")
        assert run.path.stat().st_size < SHARE
        run.say(CRASH)
        assert run.state().phase == "failed"
        run.begin()


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)])
@pytest.mark.parametrize("lines", [0, 3000])
def test_it_goes_on_after_it_is_deleted_or_truncated(run, harm, lines):
    run.say(VLLM_LOADED + UP + chatter(lines))
    assert run.state().phase == "ready"
    harm(run.path)
    assert run.follower.read().state.phase == "ready"
    run.say(statistics(3, second=50))
    assert run.state().phase == "serving"
    note = "gpuprobe: earlier lines are missing, since the file was deleted or truncated\n"
    assert run.path.read_text() == note + statistics(3, second=50)


def test_a_new_saver_goes_on_where_a_killed_one_was(run):
    run.say(VLLM_LOADED + chatter(500) + UP + chatter(3000))
    run.open()
    run.say(chatter(3000))
    assert run.state().phase == "ready"
    assert run.path.read_text().count("left out here") == 1


def test_it_goes_on_when_a_full_disk_has_room_again(run, monkeypatch):
    run.say(VLLM_LOADED)
    with monkeypatch.context() as full:
        full.setattr(side_file, "has_room", lambda *_: False)
        run.say(UP)
    run.say("later\n")
    note = f"gpuprobe: {len(UP)} bytes are left out here: the disk was full\n"
    assert run.path.read_text().endswith(f"{note}later\n")
    assert run.state().phase == "ready"


@pytest.mark.slow
def test_on_a_disk_smaller_than_its_share_the_newest_lines_are_kept(tmp_path):
    script = """mount -t tmpfs -o size=14m none "$0" || exit
        "$@" -o "$0/run" seq 3000000 >/dev/null 2>&1; sed -n '1p;$p' "$0/run/output.log" """
    command = [*in_own_namespaces("--mount"), "sh", "-c", script, tmp_path, *GPUPROBE, "record"]
    assert subprocess.check_output(command, text=True) == "1\n3000000\n"


def test_a_line_longer_than_the_share_is_shortened(run):
    run.say(f"a\n{'x' * 3 * SHARE}\nb\n")
    first, long, last = run.path.read_text().splitlines()
    assert (first, last) == ("a", "b") and long.endswith("the rest of this line is left out]")


@pytest.mark.parametrize(("has_bookmark", "most"), [(True, 1 << 20), (False, 13 << 20)])
def test_a_look_reads_little_of_a_long_log(run, monkeypatch, has_bookmark, most):
    run.open(share=1 << 30)
    run.say(VLLM_LOADED + UP + statistics(3, second=50))
    block = chatter(10_000)
    for _ in range(40):
        run.say(block)
    if not has_bookmark:
        (run.folder / ".output.log.bookmark").unlink()
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *a: read.append(len(data := pread(*a))) or data)
    state = run.follower.read().state
    assert sum(read) < most and state.was_ready
    # Statistics from before what was passed over are not given out as current.
    assert state.running_requests == (3 if has_bookmark else None)


def test_a_damaged_bookmark_is_done_without(run):
    run.say(VLLM_LOADED + UP + chatter(3000))
    path, chance = run.folder / ".output.log.bookmark", random.Random(0)
    content = path.read_bytes()
    for _ in range(100):
        damaged = bytearray(content[: chance.choice([None, None, len(content) // 2])])
        damaged[chance.randrange(len(damaged))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        assert FollowedLog([SavedOutput(run.folder)]).read().state.phase == "ready"


def test_a_summary_of_a_real_log_goes_on_as_the_log_would():
    paths = sorted(real_trace("logs").glob("*.log"))
    assert paths
    for path in paths:
        lines = [line + b"\n" for line in path.read_bytes().split(b"\n")]
        log, whole, step = ServerLog(), ServerLog(), len(lines) // 12 + 1
        for at in range(0, len(lines), step):
            for reader in (log, whole):
                reader.feed(b"".join(lines[at : at + step]))
            log = ServerLog.from_summary(log.summary())
        assert log.state() == whole.state(), path.name


def test_a_flood_keeps_its_first_and_newest_lines_in_bounded_memory():
    backlog, megabyte = Backlog(), b"x" * (2**20 - 1) + b"\n"
    for lines in (b"first\n", *[megabyte] * 100, b"last\n"):
        backlog.add(lines)
    backlog.close()
    taken = b"".join(iter(lambda: backlog.take(0), None))
    note = f"gpuprobe: {69 << 20:,} bytes are left out here: they came too fast to save\n"
    assert taken.replace(megabyte, b"") == f"first\n{note}last\n".encode()
