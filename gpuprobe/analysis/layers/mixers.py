"""Finds attention and its like, which anchor the layers, and names the projections around them."""

import re
from typing import NamedTuple

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels, block_of
from gpuprobe.model.operators import Operator
from gpuprobe.model.weights import Mixer

_LINEAR = r.CONVOLUTION + r.SCAN
_LATENT = r.LATENT_ATTENTION + r.LATENT_WRITE
_WRITES = r.KV_WRITE + r.LATENT_WRITE
_ANCHOR = re.compile(f"[{r.ATTENTION}{r.KV_WRITE}{_LATENT}{_LINEAR}]")
_ENDS_A_MIXER = re.compile(f"[{r.NORMS}{r.ACTIVATION}{r.ROUTING}{r.EXPERT_PRODUCT}]")
_MOST_INPUTS = {"attention": 4, "linear": 9}  # Q, K, V and a gate; Kimi's has many small ones

_A, _Q, _KV, _I = Operator.QKV_A_PROJ, Operator.Q_B_PROJ, Operator.KV_B_PROJ, Operator.INDEXER
# MLA's products and norms in order, up to attention, and what each product is.
_LATENT_FORMS = {
    "GnGG": (_A, _Q, _KV),
    "GnGnG": (_A, _Q, _KV),
    "GnGGnG": (_A, _Q, _A, _KV),
    # Without a latent for Q. The engines run its projection and KV's in opposite orders.
    "GGnG": (None, None, _KV),
}


class Core(NamedTuple):
    """From a mixer's first kernel that tells what it is, to its last."""

    span: range
    mixer: Mixer
    writes_cache: bool
    attends: bool
    products: int


def find_cores(kernels: Kernels) -> list[Core]:
    roles, spans = kernels.roles, []
    start = last = -1
    is_latent = False
    for found in _ANCHOR.finditer(roles):
        place = found.start()
        if last < 0 or not _continues(roles, last, place, is_latent or found[0] in _LATENT):
            spans.append(range(start, last + 1))
            start, is_latent = place, False
        last, is_latent = place, is_latent or found[0] in _LATENT
    spans.append(range(start, last + 1))
    cores = []
    for span in spans[1:]:
        held = set(roles[span.start : span.stop])
        mixer: Mixer = (
            "linear" if held & set(_LINEAR) else "mla" if held & set(_LATENT) else "attention"
        )
        writes, attends = bool(held & set(_WRITES)), bool(held & {r.ATTENTION, r.LATENT_ATTENTION})
        products = roles.count(r.PRODUCT, span.start, span.stop)
        cores.append(Core(span, mixer, writes, attends, products))
    return cores


def _continues(roles: str, last: int, place: int, is_latent: bool) -> bool:
    products = roles.count(r.PRODUCT, last, place)
    if (roles[last] in _LINEAR) != (roles[place] in _LINEAR):
        return False
    if roles[last] == r.CONVOLUTION and roles[place] == r.SCAN:
        # Mamba projects and normalises its step sizes between the two.
        return products <= _MOST_INPUTS["linear"]
    if roles[last] in _WRITES and roles[place] not in _WRITES and not products:
        return True
    if _ENDS_A_MIXER.search(roles, last, place):
        return False
    return products <= (2 if is_latent else 0)


def read_core(kernels: Kernels, mixer: Mixer) -> Block:
    """`kernels` are those of the core alone."""
    span = range(len(kernels.roles))
    own = Operator.LINEAR_ATTENTION if mixer == "linear" else Operator.ATTENTION
    names = dict.fromkeys(kernels.places(r.ATTENTION_AID, span), own)
    if not kernels.has(r.UNKNOWN_ROLE + r.INDEXER, span):
        names |= dict.fromkeys(kernels.places(r.SMALL, span), own)
    if mixer == "mla":
        after_indexer = range(kernels.roles.rfind(r.INDEXER) + 1, span.stop)
        names |= dict.fromkeys(kernels.places(r.PRODUCT, after_indexer), _KV)
    return block_of(kernels, Job.MIXER, span, names, mixer)


def read_input(kernels: Kernels, spans: list[range], core: Core) -> Block:
    """`spans` lie between norms and have products. The input begins at one and ends the kernels."""
    end = len(kernels.roles)
    if core.mixer == "mla":
        return _latent_input(kernels, range(spans[0].start, end), core)
    counts = [len(kernels.places(r.PRODUCT, span)) for span in spans]
    # Transformers' own models normalise Q before they project K, and K before V.
    is_interleaved = counts == [1, 1, 1] and core.mixer == "attention"
    span = range(spans[0 if is_interleaved else -1].start, end)
    products = kernels.places(r.PRODUCT, span)
    names: dict[int, Operator] = {}
    if len(products) <= _MOST_INPUTS[core.mixer]:
        is_linear = core.mixer == "linear"
        names = dict.fromkeys(products, Operator.LINEAR_IN_PROJ if is_linear else Operator.QKV_PROJ)
        if not is_linear:
            aids = kernels.places(r.ATTENTION_AID + r.QUANTISE, range(products[-1], end))
            names |= dict.fromkeys(aids, Operator.ATTENTION)
    return block_of(kernels, Job.INPUT, span, names, core.mixer)


def _latent_input(kernels: Kernels, span: range, core: Core) -> Block:
    products = kernels.places(r.PRODUCT, span)
    form = re.sub("n+", "n", kernels.outline(r.PRODUCT + r.NORM + r.INDEXER, span))
    # The product with KV's weights may come after the cache is written.
    form = (form + r.PRODUCT * bool(core.products)).strip(r.NORM)
    operators: tuple[Operator | None, ...] = _LATENT_FORMS.get(form, ())
    # The indexer has two or three products, and a norm for its keys.
    if found := re.fullmatch(r"GnG(GGG?n[iG]*i|GGG?i[iG]*(?<=i)|GG?i*Gi*n[iG]*i)G", form):
        inner = found[1].count(r.PRODUCT)
        on_one_stream = len({kernels.streams[place] for place in products}) == 1
        is_settled = (
            on_one_stream and inner <= 3 and not kernels.has(r.UNKNOWN_ROLE, range(*products[:3:2]))
        )
        operators = (_A, *((_Q, *[_I] * inner) if is_settled else [None] * (inner + 1)), _KV)
    names = {place: name for place, name in zip(products, operators, strict=False) if name}
    variant = "indexed" if r.INDEXER in form else "mla"
    return block_of(kernels, Job.INPUT, span, names, variant)


def read_output(kernels: Kernels, span: range, mixer: Mixer, is_whole: bool) -> Block:
    """It `is_whole` if the layer's MLP is seen to lie outside it."""
    products = kernels.places(r.PRODUCT, span)
    projection = Operator.LINEAR_OUT_PROJ if mixer == "linear" else Operator.O_PROJ
    is_gated = kernels.has(r.SIGMOID + r.ACTIVATION, range(products[0], products[-1]))
    names: dict[int, Operator] = {}
    if len(products) == 1:
        # Of MLA's two products, either may be the one whose name is not known.
        if mixer != "mla" or not kernels.has(r.UNKNOWN_ROLE, range(products[0], span.stop)):
            names = {products[0]: projection}
    elif is_whole and not is_gated and mixer != "mla":
        names = dict.fromkeys(products, projection)
    elif is_whole and not is_gated and len(products) == 2:
        names = {products[0]: _KV, products[1]: projection}
    if mixer != "linear":
        aids = kernels.places(r.ATTENTION_AID, range(products[0]))
        names |= dict.fromkeys(aids, Operator.ATTENTION)
    return block_of(kernels, Job.OUTPUT, span, names, mixer)
