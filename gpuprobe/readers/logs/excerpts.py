"""What is quoted of a log. A report is passed on, so keys and clients' text are kept out."""

import re
from collections.abc import Sequence

from gpuprobe.engines.logs.record import Record
from gpuprobe.util.masking import mask_command, mask_setting, mask_text

_LONGEST_LINE = 400
# A secret that was cut in two would not be recognised, so more is kept until it is masked.
_LONGEST_KEPT = 2500
# What follows these may be an API key or a client's text.
_PRIVATE = re.compile(
    r"non-default args:|\] args:|server_args=|Received request|Generated response|details:"
    r"|JSON body:|Receive(?: OpenAI)?:|Finish:|Dumping|LLM engine \S+ with config:"
)
_VARIABLE = re.compile(r"(NCCL_\w{1,80})( set by environment to )(.*)")
_ARGUMENTS = re.compile(r"(?<=unrecognized arguments: ).*")


def shown(record: Record) -> str:
    if record.is_echo:
        return f"{record.head}…"
    line = record.text[:_LONGEST_KEPT]
    private = _PRIVATE.search(line)
    return f"{line[: private.end()]} …" if private else line


def said(record: Record) -> str:
    """An exception about a request may quote it."""
    message = record.message[:_LONGEST_KEPT].rstrip()
    return message.partition(":")[0] if record.is_echo else message


def masked(text: str, secrets: Sequence[str]) -> str:
    text = mask_text(text, secrets)
    text = _VARIABLE.sub(lambda said: said[1] + said[2] + mask_setting(said[1], said[3]), text)
    text = _ARGUMENTS.sub(lambda words: " ".join(mask_command(words[0].split())), text)
    return text[:_LONGEST_LINE].rstrip()
