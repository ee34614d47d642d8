"""How an engine divides a model among its ranks."""

from typing import NamedTuple


class Sharding(NamedTuple):
    """Into how many parts each is cut, of which a rank holds one."""

    attention: int
    mlp: int
    shared_experts: int
    experts: int  # whether each is cut, or they are dealt out whole
    embedding: int
    lm_head: int
    expert_groups: int = 1  # among which experts are dealt out
    context: int = 1  # among which a request's KV cache is dealt out

    @classmethod
    def even(cls, parts: int) -> "Sharding":
        return cls(parts, parts, parts, parts, parts, parts)


def size_of(value: object) -> int | None:
    """An argument that counts ranks. One from a log may be anything."""
    return value if isinstance(value, int) and value > 0 else None
