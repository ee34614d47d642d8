"""A stretch of a step that does one job, and the naming of the kernels in it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from gpuprobe.analysis.layers import roles as r
from gpuprobe.model.operators import Operator


class Job(Enum):
    """A mixer is what mixes a layer's tokens: attention of any kind, or a state-space model."""

    INPUT = auto()  # a mixer's projections before it
    MIXER = auto()
    OUTPUT = auto()
    DENSE = auto()
    EXPERTS = auto()
    OTHER = auto()  # matrix products in no known form
    HEAD = auto()  # whatever follows the last layer of a forward pass


@dataclass(frozen=True)
class Kernels:
    """In order of start, a letter each."""

    roles: str
    streams: str

    def __getitem__(self, part: slice) -> "Kernels":
        return Kernels(self.roles[part], self.streams[part])

    def places(self, wanted: str, within: range) -> list[int]:
        return [place for place in within if self.roles[place] in wanted]

    def outline(self, wanted: str, within: range) -> str:
        return "".join(role for role in self.roles[within.start : within.stop] if role in wanted)

    def has(self, wanted: str, within: range) -> bool:
        return any(self.roles.find(role, within.start, within.stop) >= 0 for role in wanted)

    def chains(self, within: range) -> list[list[int]]:
        """The kernels of each stream."""
        chains: dict[str, list[int]] = {}
        for place in within:
            chains.setdefault(self.streams[place], []).append(place)
        return list(chains.values())


@dataclass
class Block:
    job: Job
    span: range
    products: int
    variant: str = ""  # blocks of one job and variant should have as many products
    names: dict[int, Operator] = field(default_factory=dict)  # that rest on its form

    @property
    def is_feed_forward(self) -> bool:
        return self.job in (Job.DENSE, Job.EXPERTS)


def block_of(
    kernels: Kernels, job: Job, span: range, names: dict[int, Operator], variant: str = ""
) -> Block:
    """A named product takes along what quantises its input and what finishes it."""
    roles, names = kernels.roles, dict(names)
    for chain in kernels.chains(span):
        for helper, order in ((r.PRODUCT_TAIL, chain), (r.QUANTISE, chain[::-1])):
            owner = None
            for place in order:
                if roles[place] in r.PRODUCT + r.GATE:
                    owner = names.get(place)
                elif roles[place] == helper and owner:
                    names[place] = owner
                elif roles[place] not in r.GLUE + r.FUSED:
                    owner = None
    return Block(job, span, roles.count(r.PRODUCT, span.start, span.stop), variant, names)
