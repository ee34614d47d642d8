"""One answer from many looks: for `status`, and for `wait`."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from gpuprobe.live.sources.activity import SHORTEST_STRETCH_SECONDS
from gpuprobe.live.status import Status
from gpuprobe.live.watcher import Watcher
from gpuprobe.model.phases import ENDED_PHASES

LOOK_SECONDS = 0.5
_PARTING_SECONDS = 1.5
# A pipe that stays open has told all that it has when it is quiet this long.
_QUIET_PIPE_SECONDS, _SILENT_PIPE_SECONDS, _ENDLESS_PIPE_SECONDS = 2, 10, 60
# The lines that give the cause may still be coming, or a new start may be about to open the log.
_LAST_WORDS_SECONDS = 2
_MOST_FAILED_STARTS = 3

READY, FAILED, TIMED_OUT, STALLED = 0, 1, 3, 4


def look_once(watcher: Watcher) -> Status:
    """Reads the log to its end, and watches living processes long enough to see what moves."""
    began = heard = time.monotonic()
    while True:
        status, now = watcher.look(), time.monotonic()
        log = watcher.target and watcher.target.log
        if log and any(source.is_open_stream for source in log.sources):
            heard = now if log.behind or not log.bytes_read else heard
            limit = _ENDLESS_PIPE_SECONDS if log.bytes_read else _SILENT_PIPE_SECONDS
            if now < heard + _QUIET_PIPE_SECONDS and now < began + limit:
                continue
        elif log and log.behind:
            continue
        if status.phase in ENDED_PHASES or status.usage is None:
            return status
        if status.usage.cpu_cores is not None:
            return status
        time.sleep(SHORTEST_STRETCH_SECONDS)


@contextmanager
def looks(watcher: Watcher, seconds: float) -> Iterator[Iterator[Status]]:
    """For that long and no longer: a thread does the looking, since /proc or NFS may hang."""
    deadline = time.monotonic() + seconds
    results: queue.Queue[Status | Exception] = queue.Queue()
    enough = threading.Event()

    def keep_looking() -> None:
        try:
            while not enough.is_set():
                results.put(watcher.look())
                log = watcher.target and watcher.target.log
                enough.wait(0 if log and log.behind else LOOK_SECONDS)
        except Exception as error:
            results.put(error)
        finally:
            watcher.close()

    def received() -> Iterator[Status]:
        while (left := deadline - time.monotonic()) > 0:
            try:
                result = results.get(timeout=min(left, 60))
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            yield result

    thread = threading.Thread(target=keep_looking, daemon=True)
    thread.start()
    try:
        yield received()
    finally:
        enough.set()
        thread.join(_PARTING_SECONDS)


def outcome_of(
    statuses: Iterable[Status],
    is_final: Callable[[], bool] = lambda: False,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[int, Status]:
    """`wait`'s exit code. `is_final`: no more evidence can come."""
    status = Status(1, False, "unknown", [], "The first check had not finished.")
    ended_at, failed_starts, began = None, 0, clock()

    def answers(status: Status) -> bool:
        """A server that has just frozen looks like a busy one, until that moves."""
        moved = status.last_move_seconds
        has_moved = moved is not None and moved < clock() - began
        return bool(status.takes_requests and (status.phase != "serving" or has_moved))

    for before, status in itertools.pairwise(itertools.chain([status], statuses)):  # noqa: B020
        # Twice, since a server says that it is ready a moment before it listens.
        if answers(status) and before.takes_requests:
            return READY, status
        # A log with no process behind it may be about to get a new start.
        is_firm = status.sources != ["log"] or is_final()
        if status.phase == "stalled" and (is_firm or clock() > began + _LAST_WORDS_SECONDS):
            return STALLED, status
        if status.phase not in ENDED_PHASES:
            ended_at = None
            if is_final() and before.phase == status.phase:
                break
            continue
        if ended_at is None:
            ended_at, failed_starts = clock(), failed_starts + (status.phase == "failed")
        if status.restart_expected:
            if failed_starts >= _MOST_FAILED_STARTS:
                break
        elif is_final() or status.exit_code is not None or clock() > ended_at + _LAST_WORDS_SECONDS:
            break
    if answers(status):
        return READY, status
    if status.phase == "stalled":
        return STALLED, status
    return FAILED if status.phase in ENDED_PHASES else TIMED_OUT, status
