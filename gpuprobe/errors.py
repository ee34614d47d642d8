"""Failures that a user can fix. Each message names the cause and the remedy."""

from pathlib import Path


class GpuprobeError(Exception):
    exit_code = 2


class InputError(GpuprobeError):
    def __init__(self, path: Path, cause: str, remedy: str) -> None:
        super().__init__(f"{path}: {cause}; {remedy}")


class DamagedFileError(InputError):
    """Nothing can be read from it. In a run folder, the other files still are."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause, "copy the run folder again")


class ForeignFileError(InputError):
    """Not a trace at all, as opposed to a damaged one. In a folder it is passed over."""

    def __init__(self, path: Path, cause: str, remedy: str = "") -> None:
        accepted = "give a run folder, an nsys SQLite export or a torch profiler JSON trace"
        super().__init__(path, cause, remedy or accepted)


class CommandNotRunError(GpuprobeError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program}: {error.strerror}; check the command after --")
        # The codes that a shell gives.
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126


class UnwritableFolderError(InputError):
    def __init__(self, folder: Path, error: OSError) -> None:
        super().__init__(
            folder, f"cannot write there ({error.strerror})", "choose another folder with -o"
        )
