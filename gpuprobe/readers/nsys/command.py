"""The command that nsys started. Only a number is taken from it, since it may hold secrets."""

import re

from gpuprobe.engines.known import ENGINES
from gpuprobe.model.flags import flags_of
from gpuprobe.readers.nsys.sqlite_file import Database

# Another program's --tp may be the size that it imitates on one GPU, as in a kernel benchmark.
_ENGINE = re.compile(rf"(?:.*/)?(?:{'|'.join(ENGINES)})(?:\.[\w.]+)?")
# With these, the replicas lie within the TP group, or are started by other commands.
_REPLICAS_ADD_NO_RANKS = re.compile(r"enable_dp_at|data_parallel_(?:rank|\w+_lb)|dp[nre]$")


def ranks_started(database: Database) -> int:
    """By an engine's flags, or else 0."""
    is_word = "name = 'PROCESS_0:COMMAND' OR name GLOB 'PROCESS_0:ARGUMENT_*'"
    rows = database.rows("META_DATA_CAPTURE", "value", where=is_word)
    # A shell's script is one argument.
    words = " ".join(str(value) for (value,) in rows).split()
    begins = next((n for n, word in enumerate(words) if _ENGINE.fullmatch(word)), len(words))
    flags = flags_of(words[begins:])

    def size(name: str) -> int:
        given = re.match(r"\d{1,4}\b", str(flags[name].value)) if name in flags else None
        return int(given[0]) if given else 1

    replicas = 1 if any(map(_REPLICAS_ADD_NO_RANKS.match, flags)) else size("data_parallel")
    return size("tensor_parallel") * size("pipeline_parallel") * replicas if flags else 0
