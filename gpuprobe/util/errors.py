"""Failures that a user can fix. Each message names the cause and the remedy."""

from pathlib import Path


class GpuprobeError(Exception):
    exit_code = 2


class InputError(GpuprobeError):
    def __init__(self, path: Path, cause: str, remedy: str) -> None:
        super().__init__()
        self.path, self.cause, self.remedy = path, cause, remedy

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}; {self.remedy}"


class DamagedFileError(InputError):
    """Nothing can be read from it. In a run folder, the other files still are."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause, "copy the run folder again")


class ForeignFileError(InputError):
    """Not a trace at all, as opposed to a damaged one. In a folder it is passed over."""

    def __init__(self, path: Path, cause: str, remedy: str = "") -> None:
        accepted = (
            "give a run folder, a torch profiler trace, an nsys report, export or CSV, or the log "
            "of a vLLM or SGLang server"
        )
        super().__init__(path, cause, remedy or accepted)


class ResultFileError(ForeignFileError):
    """Figures that were measured from outside the server, with no trace behind them."""

    def __init__(self, path: Path, maker: str) -> None:
        super().__init__(
            path,
            f"a result of {maker}, which holds no trace",
            "compare two with `gpuprobe diff OLD NEW`, or give a run folder",
        )


class AbsentTraceError(InputError):
    """It stands where a trace should be. The rest of its folder is read, and proves nothing."""


class SecondRunError(InputError):
    def __init__(self, path: Path, earlier: Path, difference: str) -> None:
        super().__init__(
            path,
            f"this is a second run or a copy, not another rank of {earlier} ({difference})",
            "give the files of one run at a time",
        )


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
