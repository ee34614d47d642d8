"""Takes prompts, answers and token ids out of the lines of a server that had clients.

Errors quote them in more ways than can be listed, so a quotation stays only if it is a name, and a
further line of a message only if it looks like a diagnostic.
"""

import re
from collections.abc import Iterator, Sequence

from gpuprobe.readers.logs.records import split

_LEFT_OUT = "…"
_SUBJECT = (
    r"prompts?|texts?|contents?|(?<!error )messages?|conversations?|quer(?:y|ies)|tool.calls?"
    r"|payload|json|grammar|regex|schema|key.string|bad.words|(?:token|input|output|fill|draft).ids"
)
_LABEL = (
    rf"(?i:(?<![a-z])(?:{_SUBJECT})(?:\b[\w ,]{{0,40}}?(?::(?= |$)|\bgot\b)|=)"
    rf"""|['"](?:{_SUBJECT})['"]:"""
    r"|(?<![a-z])(?:input_value|input|stop|(?<!num_)tokens)[:=]|\btokens? (?=\[)) *"
    r"(?! |-?[\d.]+%?(?:[,;)]|$| tokens)|(?:None|True|False)\b|<class |\w+Error\b|torch\.)"
)
# These quotes hold another error or a command. They stay, and what they hold is judged by itself.
_OPENS_A_CAUSE = r"(?:failed with error|Cuda failure(?: \d+)?|\.(?:cuh?|[ch]pp|cc|h):\d+|Command) '"
_CLOSES_A_CAUSE = r"'(?:, please check| returned non-zero| died with)|(?<=\S)'$"
_BEGINS = r"""(?:(?<![\w'"])|(?<=with error '))"""
_ENDS = rf"(?=[\s,.:;)\]}}]|$|{_CLOSES_A_CAUSE})"
_STRING = rf"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"){_ENDS}"""
# An identifier, a path, a flag, an operator, an address or a shape.
_NAME = (
    r"(?:(?:-?[A-Za-z_/<>*]|--|\d+\.\d+\.)[A-Za-z\d_./:<>=*+-]{0,200}|\[-?\d+(?:, -?\d+){0,5}\])"
)
# What is not closed reaches to the end of its line, and may go on in the next.
_QUOTED = re.compile(
    rf"(?P<label>{_LABEL})(?:{_STRING}|\[[\d, .-]*\]|(?P<labelled_rest>.*))"
    rf"|(?P<of_a_cause>{_OPENS_A_CAUSE}|{_CLOSES_A_CAUSE})"
    rf"""|{_BEGINS}(?:(?P<name>'{_NAME}'|"{_NAME}"){_ENDS}|{_STRING}|(?P<rest>b?['"].*))"""
    # No tensor's shape is this long.
    r"|-?\b\d+(?:, *(?:-?\d+|\.\.\.)){6,}"
)
_FRAME = re.compile(r'[ |]*File "[^"]+", line \d+')
_OF_A_TRACEBACK = re.compile(r"[ |+]*(?:Traceback \(most|During handling of|The above exception)")
_DIAGNOSTIC = re.compile(
    r"[\w.]*(?:Error|Exception|Interrupt|Exit)\b|\s*(?:what\(\):|frame #\d|[\^~]+$)"
    r"|terminate called|Fatal Python error|Segmentation fault|(?:Current t|T)hread 0x|For debugging"
    r"|Last error:$|Cuda failure "
    r"|.*(?:\b(?:CUDA|NCCL|HIP)\b|_CUDA_|\.(?:cuh?|cpp|cc|h|py):\d|\bKilled$)"
)


def without_quotations(message: str) -> tuple[str, bool]:
    """Also whether one of them may go on in the next line."""
    is_open = False

    def replacement(found: re.Match[str]) -> str:
        nonlocal is_open
        is_open = found["rest"] is not None or found["labelled_rest"] is not None
        return found["name"] or found["of_a_cause"] or (found["label"] or "") + _LEFT_OUT

    return _QUOTED.sub(replacement, message), is_open


def without_client_text(lines: Sequence[str], head: str, causes: Sequence[str]) -> Iterator[str]:
    """`head` is of the line before these, and `causes` are the messages that tell the failure."""
    is_open = after_frame = False
    for line in lines:
        shown = ""
        for record in split(line, has_clients=True):
            message = record.message
            # vLLM repeats a message's header before each of its lines, and SGLang writes it once.
            goes_on = record.header is None or bool(record.source and record.head == head)
            is_frame = bool(_FRAME.match(message))
            is_code = is_frame or (after_frame and message.startswith("    "))
            is_cause = any(cause.startswith(message.rstrip()) for cause in causes)
            if is_code or _OF_A_TRACEBACK.match(message):
                is_open = False
            elif not message.strip():
                pass
            elif is_cause or not goes_on or (not is_open and _DIAGNOSTIC.match(message)):
                message, is_open = without_quotations(message)
            else:
                message = _LEFT_OUT
            shown, head, after_frame = shown + record.head + message, record.head, is_frame
        yield shown
