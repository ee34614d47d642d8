"""As much of torch's modules and tensors as the hooks read, and a model made of them."""

import itertools
from math import prod
from types import SimpleNamespace as Fields

_addresses = itertools.count(1 << 30, 1 << 30)


class Tensor:
    """It has no values: on a GPU, reading one would wait."""

    def __init__(self, *shape, width=2, dtype="bfloat16", within=None, offset=0):
        self.shape, self.width, self.dtype, self.offset = shape, width, dtype, offset
        address, size = next(_addresses), self.numel() * width
        own = Fields(data_ptr=lambda: address, nbytes=lambda: size)
        self._storage = within._storage if within else own

    def numel(self):
        return prod(self.shape)

    def element_size(self):
        return self.width

    def is_floating_point(self):
        return "float" in self.dtype

    def untyped_storage(self):
        return self._storage

    def data_ptr(self):
        return self._storage.data_ptr() + self.offset


class Module:
    """Tensors and modules are its parameters and children. Calling it runs `work`, or else them."""

    def __init__(self, work=None, plain=None, **parts):
        self.work = work
        self.parameters = {name: one for name, one in parts.items() if isinstance(one, Tensor)}
        self.children = {name: one for name, one in parts.items() if isinstance(one, Module)}
        vars(self).update(parts | (plain or {}))

    def named_parameters(self, recurse, remove_duplicate):
        assert not recurse and not remove_duplicate
        return self.parameters.items()

    def named_modules(self, remove_duplicate, prefix=""):
        yield prefix, self
        for name, child in self.children.items():
            yield from child.named_modules(remove_duplicate, f"{prefix}.{name}".lstrip("."))

    def forward(self):
        for part in [self.work] if self.work else self.children.values():
            part()

    def __call__(self):
        self.forward()


def numbered(layers, first=0):
    return Module(**{str(index): layer for index, layer in enumerate(layers, first)})


class RadixAttention(Module):
    pass


def sglang_model(launch):
    """Two layers, which share their rotary embedding. `launch` is given each kernel's name."""

    def part(name, cls=Module):
        return cls(lambda: launch(name))

    rope = part("rope")

    def layer():
        attention = {"qkv_proj": part("gemm"), "rotary_emb": rope}
        attention |= {"attn": part("attend", RadixAttention), "o_proj": part("gemm")}
        shared = Module(gate_up_proj=part("gemm"), down_proj=part("gemm"))
        mlp = Module(gate=part("gemm"), shared_expert=shared, experts=part("moe"), add=part("add"))
        return Module(input_layernorm=part("norm"), self_attn=Module(**attention), mlp=mlp)

    text = Module(embed_tokens=part("embed"), layers=numbered([layer(), layer()]))
    return Module(visual=Module(blocks=numbered([Module(norm1=part("see"))])), model=text)
