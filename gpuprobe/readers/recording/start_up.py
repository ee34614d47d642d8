"""How far a run has come that is alive and has finished no step."""

from pathlib import Path

from gpuprobe.model import recording_format as layout
from gpuprobe.model.manifest import OUTPUT, PROCESSES, Manifest
from gpuprobe.model.trace import Trace

_DOING = {
    "init_device": "setting up their GPUs",
    "load_model": "loading the model",
    "profile_and_compile": "compiling",
    "warm_up": "warming up",
    "capture": "capturing graphs",
}
_WAIT = "`gpuprobe wait` returns when it takes requests."


def start_up_of(folder: Path, manifest: Manifest | None, trace: Trace) -> str | None:
    """A sentence, or None if it is past that, has ended, or may have."""
    has_stepped = any(p.recording and p.recording.steps for p in trace.processes)
    if has_stepped or manifest is None or manifest.ended or trace.lacks_processes:
        return None
    stage = _stage(trace)
    return stage if stage and _is_alive(folder, manifest) else None


def _stage(trace: Trace) -> str | None:
    workers = [p for p in trace.processes if p.group is not None or p.phases]
    opened = [phase for p in workers for phase in p.phases if phase.duration_ns is None]
    if opened:
        doing = _DOING.get(max(opened, key=lambda phase: phase.start_ns).name, "being set up")
        return f"the server is starting: its workers are {doing}. {_WAIT}"
    if not trace.processes:
        return f"the server is starting: no process has recorded anything yet. {_WAIT}"
    if trace.engine.name is None:
        has_launched = any(process.used_gpu for process in trace.processes)
        return None if has_launched else "the program is starting: it has launched nothing yet."
    if not workers:
        return f"the server is starting: only its front end has recorded so far. {_WAIT}"
    warm = sum(any(phase.name == "warm_up" for phase in p.phases) for p in workers)
    if warm < len(workers) and not trace.engine.ready_ns:
        return f"the server is starting: its workers have yet to warm up. {_WAIT}"
    return (
        "the server is starting or has had no request yet: its workers are up, and have finished "
        "no step. Send it a request once `gpuprobe wait` returns."
    )


def _is_alive(folder: Path, manifest: Manifest) -> bool:
    from gpuprobe.record.claim import is_held_by_its_worker
    from gpuprobe.record.running import started_for
    from gpuprobe.record.side_file import is_being_written

    if any(map(is_held_by_its_worker, (folder / PROCESSES).glob(f"*{layout.SUFFIX}"))):
        return True
    # A shell that has taken `env`'s variables hands them to all that it runs.
    return is_being_written(folder / OUTPUT) or any(
        manifest.command or proc.engine for proc in started_for(folder)
    )
