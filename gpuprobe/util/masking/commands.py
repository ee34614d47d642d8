"""A command line keeps its programs, the names of its flags, and the values that are harmless."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from .names import Holds, holds, is_credential, is_short_flag, takes_several
from .settings import Masker, is_wordlike
from .text import MASK, mask_text

_DEEPEST_SCRIPT = 4
_SHELL = re.compile(r"(?:ba|da|z|k|a)?sh|su|runuser")
_PROGRAM = re.compile(
    rf"{_SHELL.pattern}|python[\d.]*|vllm|sglang|gpuprobe|torchrun|ray|nsys|uvicorn|uvx?|conda"
    r"|micromamba|docker|podman|apptainer|singularity|srun|mpirun|ssh|env|exec|sudo|nohup|setsid"
    r"|timeout|nice|taskset|numactl|stdbuf|export|unset|source|set|cd|ulimit|echo|printf|cat|tee"
    r"|sleep|wait|exit|shift|trap|if|then|else|fi|for|while|do|done|\.|[{}]"
)
_SUBCOMMAND = re.compile(r"serve|run|start|bench|latency|throughput|record|profile|launch|compose")
_FILE = re.compile(
    r"[^\s=:@]+\.(?:py|sh|ya?ml|json|toml|log|sif|gguf)|(?:~|\.{0,2})/[^\s=:@]*|[\w./-]*bin/\w+"
)
_IMAGE = re.compile(r"(?=[\w./-]*(?:vllm|sglang))[\w./-]+(?::[\w.-]+)?(?:@sha256:[0-9a-f]+)?")
_LONG_FLAG = re.compile(r"--(?:[A-Za-z][\w.+-]*)?", re.ASCII)
# As -tp, -n4, -O3 and -cc.mode.
_SHORT_FLAG = re.compile(r"-(?:[a-z]{1,4}|[A-Z])(?:\d{1,3}|\.[\w.+-]+)?", re.ASCII)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(?!=)(.*)", re.ASCII | re.DOTALL)
_VARIABLE = re.compile(r"[A-Z][A-Z\d]*(?:_[A-Z\d]+)+")
_EXPANSION = re.compile(r"\$(?:[@*!?#\d]|[A-Z_]+|\{[A-Z_]+\})")
_PLAIN_WORDS = re.compile(r"""(?:[A-Z]?[a-z]{1,12}\b|\d{1,3}\b|[ .,!|%'"]|\$@|\\(?=n))+""")
_SETS_A_VARIABLE = ("-e", "--env", "-x", "--setenv", "--export", "-u")
# A shell's words, between its blanks and operators. An open quote reaches to the end.
_SHELL_WORD = re.compile(
    r"""((?:[^\s;&|<>()`'"\\]|\\[^\n]|\\\Z|'[^']*'?|"(?:[^"\\]|\\.?)*"?)+)""", re.DOTALL
)
# Strings, comments, and names or numbers.
_IN_PYTHON = re.compile(r"""('{3}|"{3}|'|")(?:\\.|(?!\1).)*\1?|#[^\n]*|[A-Za-z\d]+""", re.DOTALL)


class _Words:
    """Masks the words of one command, in their order."""

    def __init__(self, masker: Masker, depth: int) -> None:
        self._masker, self._depth = masker, depth
        self._program = ""
        self._flag = ""  # whose values are being read
        self._values = 0
        self._previous = ""
        self._wants_model = False

    def program(self, word: str) -> str:
        self._program, self._flag, self._previous = os.path.basename(word), "", word
        return mask_text(word, self._masker.secrets)

    def next(self, word: str) -> str:
        masked = self._masked(word)
        self._previous = word
        return masked

    def _masked(self, word: str) -> str:
        flag, is_first = self._flag, self._values == 0
        is_secret = bool(flag) and holds(flag) is Holds.CREDENTIAL
        name, equals, value = word.partition("=")
        if _is_flag(name, may_be_a_key=is_secret and is_first):
            self._flag, self._values = "" if equals else name, 0
            return name + equals + (value and self._value(name, value))
        self._values += 1
        if is_secret and (is_first or not re.fullmatch(r"vllm|sglang|python[\d.]*", word)):
            self._flag = "" if flag.startswith("--hf") else flag  # The model may follow it.
            return self._masker.hide(flag, word)  # Up to the next flag: --api-key takes several.
        if flag and (is_first or takes_several(flag)):
            is_known = holds(flag) in (Holds.CHOICE, Holds.PLACE) or word.lstrip()[:1] in "{["
            if is_known or re.fullmatch(r"-[a-z]*c|-m", flag) or flag in _SETS_A_VARIABLE[:-1]:
                return self._value(flag, word)
        # An unknown flag may be a switch, and so this a word of its own.
        goes_on = word.isdigit() and holds(flag) is Holds.QUANTITY
        return self._operand(flag if is_first or goes_on else "", word)

    def _value(self, flag: str, word: str) -> str:
        if re.fullmatch(r"-[a-z]*c", flag) and _SHELL.fullmatch(self._program):
            return self._script(word)
        if flag == "-c" and self._program.startswith("python"):
            self._program = ""
            self._masker.hide(flag, word)
            return _IN_PYTHON.sub(_masked_python, word)
        if flag == "-m" and self._program.startswith(("python", "torchrun")):
            self._program, self._wants_model = "", False
            return self._masker.value("model", word)
        if flag in _SETS_A_VARIABLE:
            settings = re.split(r",(?=[A-Z_]\w*=)", word) if flag == "--export" else [word]
            return ",".join(self._operand(flag, setting) for setting in settings)
        return self._masker.value(flag, word)

    def _operand(self, flag: str, word: str) -> str:
        masker = self._masker
        if assignment := _ASSIGNMENT.fullmatch(word):
            name, value = assignment.groups()
            # Base64 ends in an equals sign too.
            if _VARIABLE.fullmatch(name) or (value and is_wordlike(name)):
                return f"{name}={masker.value(name, value)}"
        if _EXPANSION.fullmatch(word) or (flag in _SETS_A_VARIABLE and _VARIABLE.fullmatch(word)):
            return word
        if _SUBCOMMAND.fullmatch(word):
            self._flag, self._wants_model = "", word == "serve"
            return word
        if self._wants_model and (not flag or _is_switch(flag)):
            self._flag, self._wants_model = "", False
            return masker.value("model", word)
        is_script = word.endswith((".py", ".sh"))
        is_path = _FILE.fullmatch(word) and (is_script or (is_wordlike(word) and not flag))
        is_image = self._program in ("docker", "podman") and _IMAGE.fullmatch(word)
        if _PROGRAM.fullmatch(os.path.basename(word) if _FILE.fullmatch(word) else word):
            return self.program(word)
        if is_image or is_path:
            self._flag = self._program = ""  # Its flags are its own from here.
            return mask_text(word, masker.secrets)
        if " " in word and _PROGRAM.fullmatch(word.partition(" ")[0]):  # As ssh is given.
            return self._script(word)
        # A word of its own is known by the one before it.
        return masker.value(flag, word) if flag else self._alone(word)

    def _alone(self, word: str) -> str:
        if "://" in word:
            return self._masker.value("model", word)
        kept = Masker(self._masker.secrets).value("", word)
        if kept != word:
            self._masker.hide(f" {self._previous[-40:]}", word)
        return kept

    def _script(self, script: str) -> str:
        if not self._depth:
            return self._masker.hide("", script)
        pieces = _SHELL_WORD.split(script)
        gaps = [gap.replace("\\\n", "").strip(" \t") for gap in pieces[::2]]
        starts = [at for at, gap in enumerate(gaps[:-1]) if gap or not at]
        for start, end in pairwise([*starts, len(gaps) - 1]):
            given = slice(2 * start + 1, 2 * end, 2)
            pieces[given] = self._simple_command(pieces[given], gaps[end])
        return "".join(pieces)

    def _simple_command(self, given: list[str], operator: str) -> list[str]:
        # Such words are in the output anyway, unless they go to a pipe or a file.
        is_message = given[0] in ("echo", "printf") and re.match(r"$|[;&\n]|\|\||>&", operator)
        if is_message and all(map(_PLAIN_WORDS.fullmatch, given)):
            return [mask_text(word, self._masker.secrets) for word in given]
        words = _Words(self._masker, self._depth - 1)
        return [words.quoted(word) for word in given]

    def quoted(self, given: str) -> str:
        try:
            (word,) = shlex.split(given)
        except ValueError:
            return self._masker.hide("", given)
        if (masked := self.next(word)) == word:
            return given
        return masked if re.fullmatch(r"[\w*=./:@-]+", masked) else shlex.quote(masked)


def _masked_python(token: re.Match[str]) -> str:
    """A program's values are in its strings and numbers."""
    text, quote = token[0], token[1]
    if quote or text[0] == "#":
        return f"{quote or '#'}{MASK}{quote or ''}"
    return text if is_wordlike(text) and not re.search(r"\d{7}", text) else MASK


def _is_flag(name: str, may_be_a_key: bool) -> bool:
    """A random key may begin with a dash or two."""
    if _LONG_FLAG.fullmatch(name):
        return name == name.lower() or (not may_be_a_key and ("." in name or is_wordlike(name)))
    if may_be_a_key:
        return is_short_flag(name) or name in ("-tp", "-pp", "-dp", "-ep")
    is_credential_flag = bool(re.fullmatch(r"-[a-z_-]+", name)) and is_credential(name)
    return is_credential_flag or bool(_SHORT_FLAG.fullmatch(name))


def _is_switch(flag: str) -> bool:
    return bool(re.match(r"--(?:enable|disable|no|enforce|trust|skip|async)[-_]", flag))


def masked_words(command: Sequence[str], masker: Masker) -> list[str]:
    words = _Words(masker, _DEEPEST_SCRIPT)
    if not command or _SUBCOMMAND.fullmatch(command[0]) or re.match(r"-|\w+=", command[0]):
        return list(map(words.next, command))
    return [words.program(command[0]), *map(words.next, command[1:])]


def mask_command(command: Sequence[str], secrets: Sequence[str] = ()) -> list[str]:
    """It reads no file, so that one command always gives the same words."""
    return masked_words(command, Masker(secrets))
