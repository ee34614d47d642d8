"""What a recorded server does that its recordings do not show."""

import contextlib
import shutil

from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.model.manifest import read_manifest
from gpuprobe.readers.logs.last_work import worked_after

_ANSWER_SECONDS = 10  # from a request's last step to its access line, at most
_LEAST_ROOM_BYTES = 1 << 16


def steps_are_unseen(seen: Evidence) -> bool:
    """Its log shows work, and no step does."""
    log, snapshots = seen.log, seen.run.ranks if seen.run else []
    if not (seen.run and seen.folder) or any(
        p.ends_early or p.step_open_since_ns for p in snapshots
    ):
        return False
    manifest = None
    with contextlib.suppress(OSError):
        manifest = read_manifest(seen.folder)
    if manifest and manifest.nsys:
        return False
    variables = manifest.environment if manifest else {}
    if (after := worked_after(log.state, seen.started, log.written, variables)) is None:
        return False
    if seen.alive and log.written and log.state.ends_in_answer:
        after = max(after, log.written - _ANSWER_SECONDS)
    return all((snapshot.last_step_ns or 0) / 1e9 <= after for snapshot in snapshots)


def log_stands_in(seen: Evidence) -> bool:
    """For a recording that ends early: the log says that all is done, and has had room to go on."""
    state = seen.log.state
    if state.requests.tokens_time is None or state.requests.unfinished or not seen.folder:
        return False
    with contextlib.suppress(OSError):
        return shutil.disk_usage(seen.folder).free > _LEAST_ROOM_BYTES
    return False
