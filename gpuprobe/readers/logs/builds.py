"""Kernels that are built just in time: the lines of a build under way, and its compiler's error."""

import re
from collections.abc import Iterator

from gpuprobe.engines.known import ENGINES
from gpuprobe.engines.logs.record import Record
from gpuprobe.engines.logs.rules import Action, Rule, bar_in
from gpuprobe.engines.logs.start import Stage
from gpuprobe.readers.logs.causes import KILLED
from gpuprobe.readers.logs.excerpts import said
from gpuprobe.readers.logs.start import TrackedStart

# Once a server has clients, only a logger's own beginning may stand before a sign.
_LOGGER = (
    r"[\d :,]*(?:[\d :,-]*- INFO - (?:\S+ - )?|(?:\[aiter\] )?(?:\[pid=\d+ pname=\S+\] )?"
    r"|[\d :-]* \[TileLang\S*\](?: \(\S+\))?: )?"
)
_NAME = re.compile(r"(?:module|ops:|kernel|build|for) [<\[`']?(\w{1,60})")
_BUILDERS = {
    "FlashInfer": r"flashinfer\.jit: (?:Building JIT module|Loading JIT ops)",
    "DeepGEMM": r"Try DeepGEMM JIT Compiling|Entering DeepGEMM JIT Pre-[Cc]ompile",
    "a torch extension": r"Building extension module ",
    "TileLang": r"TileLang begins to compile",
    "AITER": r"start build \[",
    "the engine's kernels": r"(?:Reb|B)uilding JIT module |JIT kernel warmup starting",
}
_DONE = (
    r"flashinfer\.jit: Finished loading|Loading extension module |TileLang completes to compile"
    r"|finish build \[|JIT kernel warmup finished"
)
_BARS = r"DeepGEMM(?:\S*| warmup[^:\n]*): +\d+%|Compiling CuTeDSL kernels:|JIT kernel warmup \("
_COMPILER_ERROR = (
    r"(?:nvcc|ptxas|nvlink|fatbinary|ninja:) (?:fatal|error) *: "
    r"|ptxas \S+ line \d+; (?:error|fatal)"
    r"|(?:\d\)?|\+\+|cc|cc1|cc1plus|clang|collect2|ld): (?:fatal |catastrophic )?error(?: #\d+)?: "
    r"|ld: (?:cannot find |final link failed)|: undefined reference to |Catastrophic error: "
    r"|(?:nvcc|cicc|ptxas|ccache|\+\+|gcc): (?:(?:command )?not found|No such file|Permission den)"
    r"|internal compiler error|cc1plus: out of memory|NVCC compilation failed: ."
    r"|FAILED: \[code=137\]"
)
_SAME_BUILD_SECONDS = 30


def _begins(builder: str) -> Action:
    def action(start: TrackedStart, record: Record) -> None:
        found = _NAME.search(record.message)
        start.build(f"{builder} ({found[1]})" if found else builder, "began a JIT build")

    return action


def _ends(start: TrackedStart, record: Record) -> None:
    start.move("finished a JIT build")


def _shows_bar(start: TrackedStart, record: Record) -> None:
    if (bar := bar_in(record)) is None:
        return
    builder = "DeepGEMM" if "DeepGEMM" in bar.title else "the engine's kernels"
    words = f"built {bar.done} of {bar.total} kernels"
    if words != start.last_move:
        start.build(builder if bar.done < bar.total else None, words)


def _compiler_error(start: TrackedStart, record: Record) -> None:
    """The first says most, unless the compiler was killed."""
    tracebacks, now = start.tracebacks, start.now or 0
    known = tracebacks.compiler_error
    is_news = not known or now - tracebacks.compiler_error_time > _SAME_BUILD_SECONDS
    if is_news or (KILLED.search(record.message) and not KILLED.search(known or "")):
        tracebacks.compiler_error, tracebacks.compiler_error_time = said(record).strip(), now


def _of_any_logger(sign: str, action: Action) -> Iterator[Rule]:
    for header in None, *ENGINES:
        yield Rule(sign, action, header, Stage.START_UP, lead=".*?")
        yield Rule(sign, action, header, Stage.READY, lead=_LOGGER)


# These come before the engines' rules: a build's line may follow a progress bar with no newline.
PROGRESS_RULES = (
    *(rule for name, sign in _BUILDERS.items() for rule in _of_any_logger(sign, _begins(name))),
    *_of_any_logger(_DONE, _ends),
    Rule(_BARS, _shows_bar, None, Stage.START_UP | Stage.READY),
)
# Some builders print the compiler's output before their exception, and some within it.
ERROR_RULES = tuple(
    Rule(sign, _compiler_error, header, ~Stage.UNKNOWN, lead=lead, is_error=True)
    for sign, lead in ((_COMPILER_ERROR, ".*?"), ("Killed|Segmentation fault", r"(?:\S*sh: .*)?"))
    for header in (None, *ENGINES)
)
