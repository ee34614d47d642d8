"""The `console` blocks of a page: commands after `$ `, each followed by what it prints.

A line of `...` stands for one or more omitted lines, and `<age>` for the time since a file was
written. Everything else must match exactly. `$ echo $?` shows the last command's exit code.
"""

import re
import shlex
from difflib import SequenceMatcher
from itertools import groupby

from tests.docs.manual import tokens_of
from tests.support.commands import invoke

OMITTED = "..."
AGE = re.compile(r"(\d+ (s|min|h|days?) )+ago")


def refreshed(text):
    """The page, with what its commands print now. It is unchanged if that is what it shows."""
    lines = text.split("\n")
    for block in reversed(tokens_of(text)):
        if block.type not in ("fence", "code_block"):
            continue
        is_transcript = block.content.startswith("$ ")
        assert block.info == ("console" if is_transcript else "sh"), (
            f"a block must be `console` and begin with `$ `, or `sh` commands:\n{block.content}"
        )
        if is_transcript:
            first, end = block.map
            lines[first + 1 : end - 1] = _replay(block.content)
    return "\n".join(lines)


def _replay(transcript):
    result = None
    for entry in re.split(r"^\$ ", transcript, flags=re.M)[1:]:
        command, *shown = entry.splitlines()
        yield f"$ {command}"
        if command == "echo $?":
            yield str(result.exit_code)
            continue
        program, *arguments = shlex.split(command)
        assert program == "gpuprobe", f"only gpuprobe's output can be checked: {command}"
        result = invoke(*arguments)
        assert result.exit_code != 2, result.output
        yield from excerpt(AGE.sub("<age> ago", result.stdout).splitlines(), shown)


def excerpt(printed, shown):
    """The stretches of `printed` that are most like those between the omissions in `shown`."""
    if OMITTED not in shown:
        return printed
    groups = groupby(shown, lambda line: line == OMITTED)
    stretches = [list(lines) for is_omission, lines in groups if not is_omission]
    kept, position = [], 0
    for stretch in stretches:
        first, end = _most_like(stretch, printed, position)
        kept += [OMITTED] * (first > position) + printed[first:end]
        position = end
    return kept + [OMITTED] * (position < len(printed))


def _most_like(stretch, printed, earliest):
    for first in range(earliest, len(printed)):
        if printed[first : first + len(stretch)] == stretch:
            return first, first + len(stretch)
    words = " ".join(stretch).split()
    cuts = {i for i in range(1, len(printed)) if _is_mid_sentence(printed[i - 1], printed[i])}
    return max(
        (
            (first, end)
            for first in range(earliest, len(printed))
            for end in range(first + 1, min(first + 2 * len(stretch) + 2, len(printed)) + 1)
            if printed[first] and printed[end - 1] and first not in cuts and end not in cuts
        ),
        key=lambda span: SequenceMatcher(
            None, words, " ".join(printed[slice(*span)]).split(), autojunk=False
        ).ratio(),
        default=(earliest, earliest),
    )


def _is_mid_sentence(above, below):
    is_wrapped_prose = below.startswith(" ") and "  " not in below.strip()
    return is_wrapped_prose and above != "" and not above.endswith(".")
