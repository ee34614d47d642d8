"""NCCL's variables: those that a run had, and which of them a benchmark may take from it."""

import re
from typing import Literal

import msgspec

from gpuprobe.util.masking import MASK

# The workers' own environment; that of `record`; the engine's habits alone; or nothing.
Source = Literal["workers", "launcher", "engine", "unknown"]
Unusable = Literal["masked", "library", "file", "address", "diagnostic", "unrecognised"]

# A run may be anyone's, so a variable is taken only if its name and its value are both of a form
# that is known to tune NCCL. Even a number can name a file or a plugin, so these come first.
_NEVER: dict[Unusable, re.Pattern[str]] = {
    "diagnostic": re.compile(
        r"DEBUG|DUMP|_RAS_|NVTX|THREAD_NAME|NO_CACHE|ERROR_HANDLING|BLOCKING_WAIT|^NCCL_VERSION"
    ),
    "library": re.compile(r"PLUGIN|_LIB|_SO_|GDRCOPY"),
    "file": re.compile(r"FILE|PATH|_DIR$|_HOME$|_ROOT$"),
    "address": re.compile(r"IFNAME|ADDR|_HCA|_ID$|HOSTID|UUID|FAMILY|GID_INDEX|PKEY|^NCCL_NET$"),
}
_TAKES_NUMBERS = re.compile(
    r"NCCL_(?:P2P|SHM|NVLS|NVLSTREE|NVB|NVLINK|MNNVL|CUMEM|SYM|WIN|LL|LL128|PAT|COLLNET|MIN|MAX"
    r"|IB|NET|SOCKET|PXN|GDR|DMABUF|GRAPH|LAUNCH|WORK|CTA|CGA|IGNORE|THREAD)_[A-Z\d_]{1,60}"
    r"|NCCL_(?:BUFFSIZE|NTHREADS|CHUNK_SIZE|CROSS_NIC|NSOCKS_PERTHREAD|NCHANNELS_PER_NET_PEER"
    r"|RUNTIME_CONNECT|(?:LOCAL|LEGACY_CUDA)_REGISTER|MEM_SYNC_DOMAIN|CHECK_POINTERS)",
    re.ASCII,
)
_TAKES_WORDS = re.compile(
    r"NCCL_(?:ALGO|PROTO|LAUNCH_MODE|CTA_POLICY|SYM_KERNEL|(?:P2P|NET_GDR|NET_MERGE)_LEVEL)"
)
_NUMBERS = re.compile(r"(?:-?\d{1,18}(?: -?\d{1,18}){0,8}|0x[\da-fA-F]{1,16})?", re.ASCII)
_WORDS = re.compile(r"[\w,;:^| ]{0,200}", re.ASCII)
# These say where a process is, or where NCCL is installed.
_OF_THE_PLACE = re.compile(r"IFNAME|COMM_ID|HOSTID|_ADDR$|UUID|_(?:DIR|HOME|ROOT|PATH)$")


class RunSettings(msgspec.Struct):
    source: Source
    variables: dict[str, str]
    set_by_engine: list[str] = []  # those of `variables` that it is only assumed to have set
    differ_by_rank: list[str] = []  # `variables` has the lowest rank's

    @property
    def is_whole(self) -> bool:
        """Whether a variable that is left out was not set."""
        return self.source in ("workers", "launcher")


def is_nccl_variable(name: str) -> bool:
    """An engine's own choice of a library is one too."""
    return name.startswith("NCCL_") or name.endswith("_NCCL_SO_PATH")


def is_a_setting(name: str) -> bool:
    """Whether a benchmark must share it with a run to be that run's floor."""
    is_incidental = _NEVER["diagnostic"].search(name) or _OF_THE_PLACE.search(name)
    return name.startswith("NCCL_") and not is_incidental


def why_unusable(name: str, value: str) -> Unusable | None:
    for why, pattern in _NEVER.items():
        if pattern.search(name):
            return why
    if MASK in value:
        return "masked"
    if _TAKES_WORDS.fullmatch(name) and _WORDS.fullmatch(value):
        return None
    return None if _TAKES_NUMBERS.fullmatch(name) and _NUMBERS.fullmatch(value) else "unrecognised"
