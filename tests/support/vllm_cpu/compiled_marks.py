"""Prints what the real Dynamo traces, and which marks fire, as marks are put on and taken off."""

import json
import struct
from types import SimpleNamespace

import torch

from gpuprobe.engines.collective_marks import Collective, CollectiveMarks
from gpuprobe.engines.marks import Marks, sites_of
from gpuprobe.engines.patching import Patcher


class Backend:
    def forward(self, values):
        return values + 1


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.impl, self.o_proj = Backend(), torch.nn.Linear(2, 2)

    def forward(self, values):
        return self.o_proj(attend(values) if self.impl else values)


@torch.library.custom_op("test::attend", mutates_args=())
def attend(values: torch.Tensor) -> torch.Tensor:
    return layer.impl.forward(values)


attend.register_fake(torch.empty_like)
layer, graphs, fired = Attention(), [], []
native = SimpleNamespace(begin_mark=lambda *mark: fired.append(mark), end_mark=lambda: None)
native.begin_collective = lambda numbers: fired.append(struct.unpack("4q", numbers))
native.end_collective = native.end_mark
marks = Marks(native, Patcher(native, "test"))


def compiled():
    torch._dynamo.reset()
    backend = lambda graph, inputs: graphs.append(graph.code) or graph.forward  # noqa: E731
    return torch.compile(layer, backend=backend, fullgraph=True)


model = compiled()
model(torch.ones(2))
with marks.at(sites_of(layer.impl, ["forward"], 3, "attention")):
    model(torch.ones(2))
model(torch.ones(2))
compilations = len(graphs)
# As when a compiled helper of an uncompiled model calls a marked module.
with marks.at(sites_of(layer.o_proj, ["forward"], 3, "o_proj")):
    compiled()(torch.ones(2))
# The same for a collective's, which stay on.
allreduce = {"forward": Collective("allreduce")}
sites = (CollectiveMarks(native).sites(one, allreduce, 5) for one in (layer.impl, layer.o_proj))
marks.keep([site for some in sites for site in some])
compiled()(torch.ones(2))
print(json.dumps({"compilations": compilations, "fired": fired, "graphs": graphs}))
