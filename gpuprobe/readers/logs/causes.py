"""What an exception shows of why a capture or a build failed."""

import re

from gpuprobe.engines.known import ENGINES

# The first that fits is taken, since it brings the later ones about.
CAUSES = {
    "build": re.compile(
        r"(?i)ninja (?:build failed|exited|is required)|Error building extension"
        r"|Failed to (?:build JIT|compile)|Build failed with|(?:NV\w+|C\+\+) compil\w+ (?:fail|err)"
        r"|PTXASError|(?:CalledProcess|FileNotFound)Error.*'\S*\b(?:ninja|nvcc|ptxas|g?cc|[cg]\+\+)'"
    ),
    "out_of_memory": re.compile(r"(?i)out of memory|OutOfMemory|ALLOC_FAILED|MemoryAllocation"),
    "unsupported_operation": re.compile(
        r"(?i)when stream is capturing|during (?:CUDA graph |stream )?capture|StreamCapture"
        r"|STREAM_CAPTURE|capturing (?:blocking )?stream"
    ),
    "backend": re.compile(
        r"(?i)attention/backends/|attention/\w+_backend\.py|\bbackend\b|flashinfer|flash_attn"
        r"|flash_?mla|deep_?gemm|deep_?ep|cutlass|cublas|nccl|triton"
    ),
}
KILLED = re.compile(r"\bKilled\b|code=137|status 137|signal 9\b|SIGKILL|cc1plus: out of memory")
# Any error in a capture makes the calls after it fail in this way.
_AFTERMATH = re.compile(r"(?i)previous error during capture|capture_?invalidated")
_ABSOLUTE_PATH = re.compile(r"""(?<![\w.])/[^\s"':,]+""")
_INSTALL_FOLDER = re.compile(rf".*(?:site|dist)-packages/|.*/(?:{'|'.join(ENGINES)})/|/(?:.*/)?")


def causes_in(message: str, file: str) -> list[str]:
    """`file` raised it. Where a package is installed, as in /opt/tritonserver, says nothing."""
    if _AFTERMATH.search(message):
        return []
    message = _ABSOLUTE_PATH.sub(lambda path: _within_package(path[0]), message)
    return [
        cause
        for cause, sign in CAUSES.items()
        if sign.search(message) or (cause == "backend" and sign.search(_within_package(file)))
    ]


def _within_package(path: str) -> str:
    folder = _INSTALL_FOLDER.match(path)
    return path[folder.end() :] if folder else path
