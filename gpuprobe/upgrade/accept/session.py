"""One acceptance run, from the server's start to the result's file."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuprobe.analysis.setup import Setup, describe_setup
from gpuprobe.analysis.steps import Analysis
from gpuprobe.live.phase.stalls import Patience
from gpuprobe.live.status import Status
from gpuprobe.loading import Input
from gpuprobe.model.manifest import OUTPUT, RESULT
from gpuprobe.model.phases import DEFAULT_STALL_SECONDS, ENDED_PHASES, START_UP_PHASES
from gpuprobe.model.selection import Choice
from gpuprobe.readers.recording import run_folder
from gpuprobe.record.environment import check_recorder
from gpuprobe.record.launcher import check_runnable
from gpuprobe.upgrade.accept.client import KEY_VARIABLE, Endpoint, Key
from gpuprobe.upgrade.accept.conclusion import Course, conclude
from gpuprobe.upgrade.accept.interruption import Interruption
from gpuprobe.upgrade.accept.options import Options
from gpuprobe.upgrade.accept.server import Server, StartError, status_of
from gpuprobe.upgrade.accept.trial import ServerLostError, Trial
from gpuprobe.upgrade.results.result import Acceptance
from gpuprobe.util.errors import (
    CommandNotRunError,
    GpuprobeError,
    InputError,
    UnwritableFolderError,
)

_NO_FOLDER = "no run folder was given; start the server with `gpuprobe record`, and name its folder"
_KEY_FLAG = re.compile("--api[-_]key(=|$)")
_GIVE_THE_FOLDER = "with --url, give the folder that the server is being recorded into"


@dataclass(frozen=True)
class ToStart:
    command: Sequence[str]
    timeout: float
    patience: Patience
    show_output: bool


@dataclass(frozen=True)
class AlreadyUp:
    url: str
    recording: Path | None


class Session:
    """Whatever is the user's mistake is raised on creation, before anything is started."""

    def __init__(
        self,
        target: ToStart | AlreadyUp,
        folder: Path,
        options: Options,
        tell: Callable[[str], None],
        show: Callable[[Status], None],
    ) -> None:
        self._target, self._folder, self._options = target, folder, options
        self._tell, self._show = tell, show
        self._key = Key.find(os.environ, starts_server=isinstance(target, ToStart))
        self._server: Server | None = None
        self._cold_start_s: float | None = None
        self._no_recording = _NO_FOLDER
        if isinstance(target, ToStart):
            check_recorder(None)
            _check_program(target.command[0])
        elif target.recording:
            _check_live(target.recording)
        self._recording = folder if isinstance(target, ToStart) else target.recording
        _create(folder)
        self.interruption = Interruption()

    def run(self) -> Acceptance:
        warm, lost, survivors = isinstance(self._target, AlreadyUp), None, []
        trial = Trial(self._options, self._recording, warm, self.interruption, self._tell)
        interrupted = False
        try:
            if isinstance(target := self._target, ToStart):
                if warning := _on_the_key(target.command, self._key):
                    self._tell(warning)
                self._tell(f"starting the server; its output is in {self._folder / OUTPUT}")
                self._server = Server(target.command, self._folder, target.show_output)
            with self.interruption.allowed():
                endpoint, analysis = self._reach(), self._analysis()
                setup = describe_setup(analysis) if analysis else Setup()
                del analysis
                trial.run(endpoint, setup)
        except (StartError, ServerLostError, GpuprobeError) as error:
            lost = str(error)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            if self._server:
                survivors = self._stop(self._server)
        if survivors:
            trial.caveats.append(f"These processes survived SIGKILL: {survivors}.")
        analysis = self._analysis()
        course = Course(warm, self._cold_start_s, lost, interrupted, self._no_recording)
        return conclude(trial, analysis, self._options, course)

    def save(self, document: str) -> None:
        draft = self._folder / f".{RESULT}"
        try:
            draft.write_text(document)
            draft.replace(self._folder / RESULT)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise UnwritableFolderError(self._folder, error) from error

    def _reach(self) -> Endpoint:
        target, timeout = self._target, self._options.request_timeout
        if isinstance(target, AlreadyUp):
            return Endpoint(target.url, self._key, timeout)
        assert self._server
        address = self._server.wait(target.timeout, target.patience, self._show)
        self._cold_start_s = round(time.monotonic() - self._server.began, 1)
        return Endpoint(address.url, self._key, timeout, address.socket)

    def _stop(self, server: Server) -> list[int]:
        signals = len(self.interruption.received)
        self._tell("stopping the server; Ctrl-C kills it at once")
        return server.stop(lambda: len(self.interruption.received) > signals)

    def _analysis(self) -> Analysis | None:
        try:
            return Input([self._recording], None, Choice()).singles if self._recording else None
        except (GpuprobeError, MemoryError) as error:
            self._no_recording = f"the recording cannot be read: {str(error) or 'out of memory'}"
            return None


def _on_the_key(command: Sequence[str], key: Key | None) -> str | None:
    """Said at once, since the refusal would come only after minutes of loading."""
    if not any(_KEY_FLAG.match(word) for word in command):
        return None
    if key and any(key.value in word for word in command):
        return None
    return (
        f"warning: the server is given --api-key, and {KEY_VARIABLE} does not hold that key, "
        "so its requests may be refused"
    )


def _check_program(program: str) -> None:
    try:
        check_runnable(program)
    except CommandNotRunError as error:
        if run_folder.recognises(Path(program)):
            raise GpuprobeError(
                f"{program} is a run folder; add --url with its server's address"
            ) from None
        raise GpuprobeError(str(error)) from None


def _check_live(recording: Path) -> None:
    if not os.path.isdir(recording) or not os.access(recording, os.R_OK | os.X_OK):
        raise InputError(recording, "no such folder, or no permission to read it", _GIVE_THE_FOLDER)
    if not run_folder.recognises(recording):
        raise InputError(recording, "not a run folder", _GIVE_THE_FOLDER)
    status = status_of(recording, Patience(DEFAULT_STALL_SECONDS))
    if status.phase in ENDED_PHASES:
        raise InputError(recording, f"its server has {status.phase}", _GIVE_THE_FOLDER)
    if status.phase in START_UP_PHASES and status.engine:
        raise InputError(recording, "its server is still starting", "run `gpuprobe wait` first")


def _create(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        folder.chmod(0o700)
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    except FileExistsError:
        raise InputError(
            folder, "it exists, and a result is never overwritten", "choose a new name with -o"
        ) from None
    except OSError as error:
        raise UnwritableFolderError(folder, error) from error
