"""Advice in an engine's own flags. Each engine's advice.py spells it for the recorded version."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from .facts import EngineFacts


class WaitWords(NamedTuple):
    summary: str
    cause: str  # its id
    evidence: str  # with a place for a count
    advice: str


@dataclass(frozen=True)
class Advice:
    """Each method gives words for a sentence, or None if there is no such setting to change.

    Those in backticks can be pasted. What the hooks saw of the settings outranks the version.
    """

    engine: EngineFacts
    # The hooks' reasons for a step with no graph that are this engine's own: cause and advice.
    reasons: ClassVar[Mapping[str, tuple[str, str]]] = {}
    # For the kinds of waiting that only this engine logs.
    waits: ClassVar[Mapping[str, WaitWords]] = {}

    def eager_flag(self) -> str | None:
        """The flag that turns graphs off."""
        return None

    def full_decode_graphs(self) -> str | None:
        """Asks for one graph for each decode step."""
        return None

    def capture_up_to(self, tokens: int) -> str | None:
        """It may capture a little more, where the engine would otherwise stop short."""
        return None

    def capture_sizes(self, tokens: Sequence[int]) -> str | None:
        return None

    def capture_also(self, tokens: Sequence[int]) -> str | None:
        return self.capture_sizes([*self._listed, *tokens])

    def admit_at_most(self, requests: int) -> str | None:
        """To one step of one rank."""
        return None

    def overlap_scheduling(self) -> str | None:
        """A whole clause: how to let the scheduler work while the GPU does."""
        # With no flag against it, it is on, or the engine found it incompatible.
        if self.engine.overlap_scheduling or self.engine.overlap_disabled_by_flag is False:
            return None
        return self._turn_overlap_on()

    def shorten_collections(self) -> str | None:
        """A whole sentence, about the garbage collector."""
        return None

    def triton_attention(self) -> str | None:
        return None

    def tensor_parallel(self, size: int) -> str | None:
        return None

    def all_to_all_backend(self) -> str | None:
        """The flag that chooses how tokens travel to their experts."""
        return None

    def eight_bit_weights(self) -> str | None:
        """Quantises a 16-bit checkpoint as it loads."""
        return None

    def speculate(self, drafts: int) -> str | None:
        """With a draft model in the place of DRAFT, which proposes this many tokens a step."""
        return None

    def hooked_executor(self) -> str | None:
        """Starts the workers in the way that the hooks are best tested with."""
        return None

    def avoid_downgrade(self, cause: str) -> str | None:
        """Completes "Compare one run"."""
        return None

    @property
    def decode_sizes(self) -> list[int]:
        """In tokens, of the best graphs that a decode step can have."""
        return self.engine.full_graph_sizes or self.engine.captured_sizes or []

    @property
    def _listed(self) -> list[int]:
        """The sizes that a new list replaces."""
        return self.decode_sizes

    def _extend_list(self, tokens: int) -> str | None:
        """A list that was given outranks any limit. The new sizes keep padding under a half."""
        start = max(self._listed, default=tokens)
        doublings = (start << n for n in range(1, tokens.bit_length()))
        return self.capture_also([*(size for size in doublings if 0 < size < tokens), tokens])

    def _turn_overlap_on(self) -> str | None:
        return None

    def _remove_overlap_flag(self, flag: str) -> str:
        return f"remove `{flag}`" + (
            "" if self.engine.overlap_disabled_by_flag else ", if it is set"
        )

    @property
    def _width(self) -> int:
        return self.engine.tokens_per_request or 1

    def _requests(self, tokens: int) -> int:
        return -(-tokens // self._width)

    def _is_at_least(self, *release: int) -> bool | None:
        """A build from source or a fork counts as the release that its version begins with."""
        found = re.match(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", self.engine.version or "")
        version = tuple(map(int, found.groups("0"))) if found else ()
        # One made without tags calls itself 0.0.0 or 0.1.
        return version >= release if version >= (0, 2) else None


def on_grid(size: int, wide_step: int) -> int:
    """The next size that the engines capture unasked."""
    if size <= 4:
        return 4 if size == 3 else size
    step = 8 if size <= 256 else wide_step
    return -(-size // step) * step


def joined(numbers: Iterable[int], separator: str = " ") -> str:
    return separator.join(map(str, numbers))
