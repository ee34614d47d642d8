"""The named values of a step's fields."""

from enum import IntEnum

from gpuprobe.engines.native import STEP_KINDS

# Of the steps that `verify` judges. It is here so that the command line needs no numpy for it.
DEFAULT_MIN_SHARE = 0.99
# The `step_source` of an input whose steps nothing marks.
INFERRED = "inferred"


class Named(IntEnum):
    @property
    def label(self) -> str:
        return self.name.lower()


class StepKind(Named):
    UNKNOWN = STEP_KINDS["unknown"]
    DECODE = STEP_KINDS["decode"]
    PREFILL = STEP_KINDS["prefill"]
    MIXED = STEP_KINDS["mixed"]
    DUMMY = STEP_KINDS["dummy"]
    EMPTY = STEP_KINDS["empty"]


class StepPath(Named):
    """The first four numbers are also the recording format's declared paths."""

    UNKNOWN = 0
    FULL = 1
    PIECEWISE = 2
    EAGER = 3
    PARTIAL = 4
    GRAPH = 5
    EMPTY = 6


#: PARTIAL is not among them: most of such a step ran eager.
REPLAYED_PATHS = (StepPath.FULL, StepPath.PIECEWISE, StepPath.GRAPH)


class WindowCause(Named):
    """Why a step was in a timing window. These numbers are part of the recording format."""

    SCHEDULE = 1
    REQUEST = 2
    CHANGE = 3


class Evidence(Named):
    NONE = 0
    DECLARED = 1
    LAUNCHED = 2
    EXECUTED = 3
