"""Finds attention and its like, which anchor the layers, and names the projections around them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels, block_of
from gpuprobe.model.operators import Operator
from gpuprobe.model.weights import Mixer

_LINEAR = r.CONVOLUTION + r.SCAN
_LATENT = r.LATENT_ATTENTION + r.LATENT_WRITE
_WRITES = r.KV_WRITE + r.LATENT_WRITE
_ANCHOR = re.compile(f"[{r.ATTENTION}{r.KV_WRITE}{r.LONE_ROPE}{_LATENT}{_LINEAR}]")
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
_LATENT_PREFILL = re.compile(r"(aG|[tX])[nN]+(Gn+GG|(Gn+)?GGn+G)$")
_NEAR = 24  # kernels, within which a mixer's projections lie


class Core(NamedTuple):
    """From a mixer's first kernel that tells what it is, to its last."""

    span: range
    mixer: Mixer
    writes_cache: bool
    mixes: bool  # it is more than a write to a cache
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
        products = roles.count(r.PRODUCT, span.start, span.stop)
        mixer: Mixer = "attention"
        if held & set(_LINEAR):
            mixer = "linear"
        elif products or held & set(_LATENT) or _has_latent_form(kernels, span):
            mixer = "mla"
        mixes = bool(held & {r.ATTENTION, r.LATENT_ATTENTION, r.SCAN})
        cores.append(Core(span, mixer, bool(held & set(_WRITES)), mixes, products))
    mixers = Counter(core.mixer for core in cores)
    is_mla = mixers["mla"] >= mixers["attention"] or _is_latent_prefill(kernels, cores)
    if is_mla and not kernels.has(_LATENT, range(len(roles))):
        # The others have lost the form by which these were known.
        cores = [c._replace(mixer="mla") if c.mixer == "attention" else c for c in cores]
    return cores


def _has_latent_form(kernels: Kernels, span: range) -> bool:
    """Ordinary attention kernels serve MLA too."""
    wanted = r.PRODUCT + r.NORMS + r.ACTIVATION + r.ROUTING
    if not kernels.outline(wanted, range(span.stop, span.stop + _NEAR)).startswith("GG"):
        return False
    before = kernels.outline(wanted, range(max(span.start - _NEAR, 0), span.start))
    return bool(re.search("[nN]Gn+GG$", before))


def _is_latent_prefill(kernels: Kernels, cores: list[Core]) -> bool:
    """Only one product follows attention, so several layers must show the form after an MLP."""
    wanted = r.PRODUCT + r.NORMS + r.ACTIVATION + r.ROUTING + r.EXPERT_PRODUCT
    starts = [core.span.start for core in cores if core.mixer == "attention"][-3:]
    outlines = (kernels.outline(wanted, range(max(end - _NEAR, 0), end)) for end in starts)
    return len(starts) == 3 and all(map(_LATENT_PREFILL.search, outlines))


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
    is_after_write = roles[last] in _WRITES and roles[place] not in _WRITES
    # MLA's prefill gathers and projects the cached context, a piece at a time.
    has_aid = roles.find(r.ATTENTION_AID, last, place) >= 0
    return products <= (2 if is_latent else is_after_write or has_aid)


@lru_cache(maxsize=256)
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
    elif kernels.roles.count(r.PRODUCT) == 2:
        names |= dict.fromkeys(kernels.places(r.PRODUCT, span), own)  # Mamba's step sizes
    return block_of(kernels, Job.MIXER, span, names, mixer)


def read_input(kernels: Kernels, spans: list[range], core: Core) -> Block:
    """`spans` lie between norms and have products. The input begins at one and ends the kernels."""
    end = len(kernels.roles)
    if core.mixer == "mla":
        return _latent_input(kernels, range(spans[0].start, end), core)
    counts = [len(kernels.places(r.PRODUCT, span)) for span in spans]
    # Transformers' own models normalise Q before they project K, and K before V.
    is_interleaved = counts[-3:] == [1, 1, 1] and core.mixer == "attention"
    doubts = r.ACTIVATION + r.UNKNOWN_ROLE + r.BOUNDARY + r.SAMPLING + r.LOOKUP + r.EXCHANGES
    is_interleaved = is_interleaved and not kernels.has(
        doubts, range(spans[-3].start, spans[-1].start)
    )
    span = range(spans[-3 if is_interleaved else -1].start, end)
    products = kernels.places(r.PRODUCT, span)
    names: dict[int, Operator] = {}
    # An engine's MLA has that form too. Transformers has no kernel of its own for rope.
    may_be_latent = is_interleaved and kernels.has(r.ROPE, span)
    if len(products) <= _MOST_INPUTS[core.mixer] and not may_be_latent:
        is_linear = core.mixer == "linear"
        names = dict.fromkeys(products, Operator.LINEAR_IN_PROJ if is_linear else Operator.QKV_PROJ)
        if not is_linear:
            aids = kernels.places(r.ATTENTION_AID + r.QUANTISE, range(products[-1], end))
            names |= dict.fromkeys(aids, Operator.ATTENTION)
    return block_of(kernels, Job.INPUT, span, names, core.mixer)


def _latent_input(kernels: Kernels, span: range, core: Core) -> Block:
    products = kernels.places(r.PRODUCT, span)
    form = kernels.outline(r.PRODUCT + r.NORM + r.INDEXER, span)
    # The product with KV's weights may come after the cache is written.
    form = re.sub("n+", "n", form + r.PRODUCT * bool(core.products)).strip(r.NORM)
    operators: Sequence[Operator | None] = _LATENT_FORMS.get(form, ())
    if form == "GnG":
        is_query = not core.products and not kernels.has(r.ROPE + r.UNKNOWN_ROLE, range(*products))
        operators = (_A, _Q if is_query else None)
    elif re.fullmatch(r"GnGG[Gni]*in?G", form):
        operators = (_A, *_query_and_indexer(kernels, products[: form.count(r.PRODUCT) - 1]), _KV)
    names = {place: name for place, name in zip(products, operators, strict=False) if name}
    return block_of(kernels, Job.INPUT, span, names, "indexed" if r.INDEXER in form else "mla")


def _query_and_indexer(kernels: Kernels, products: list[int]) -> list[Operator | None]:
    """Of all `products` but the first. Q's comes before the indexer's, or has its own stream."""
    first, *rest = products
    stream = kernels.streams[kernels.roles.rfind(r.INDEXER)]
    apart = [place for place in rest if kernels.streams[place] != stream]
    is_doubtful = len(apart) > 1 or kernels.has(r.UNKNOWN_ROLE, range(first, rest[0]))
    if is_doubtful or len(rest) not in (3, 4):  # The indexer has two products, or three.
        return [None] * len(rest)
    return [_Q if place == (apart or rest)[0] else _I for place in rest]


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
