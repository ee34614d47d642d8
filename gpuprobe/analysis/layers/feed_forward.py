"""Names the kernels of a dense MLP, or of a mixture of experts."""

import re
from collections.abc import Iterable

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels, block_of
from gpuprobe.model.operators import Operator

_OF_EXPERTS = r.ROUTING + r.EXPERT_PRODUCT
_MOST_LAUNCHES = 4  # of one projection: gate and up apart, or a long batch in pieces


def looks_like_feed_forward(kernels: Kernels, span: range) -> bool:
    outline = kernels.outline(r.PRODUCT + r.ACTIVATION, span).strip(r.ACTIVATION)
    return r.ACTIVATION in outline or kernels.has(_OF_EXPERTS, span)


def read_feed_forward(kernels: Kernels, span: range, is_expected: bool) -> Block | None:
    """Where one `is_expected`, two products are enough: the activation may be fused or nameless."""
    if kernels.has(_OF_EXPERTS, span):
        return block_of(kernels, Job.EXPERTS, span, _experts(kernels, span))
    if not kernels.has(r.PRODUCT, span):
        return block_of(kernels, Job.EXPERTS, span, {}, "nameless")
    if names := _dense(kernels, span, is_expected):
        return block_of(kernels, Job.DENSE, span, names)
    if looks_like_feed_forward(kernels, span):
        return block_of(kernels, Job.DENSE, span, {})
    return None


def _dense(kernels: Kernels, span: range, is_expected: bool) -> dict[int, Operator]:
    products = kernels.places(r.PRODUCT, span)
    if len(products) < 2:
        return {}
    inner = range(products[0], products[-1])
    activations = kernels.places(r.ACTIVATION, inner)
    is_doubtful = kernels.has(r.UNKNOWN_ROLE + r.SAMPLING, span)
    if not activations:
        if len(products) > 2 or not is_expected or kernels.has(r.SAMPLING, span):
            return {}
        beyond = range(products[-1], span.stop)
        if kernels.has(r.UNKNOWN_ROLE + r.ACTIVATION, beyond):
            return {}
        if kernels.has(r.UNKNOWN_ROLE + r.ACTIVATION, range(span.start, products[0])):
            return {}
        pointwise = kernels.places(r.FUSED + r.GLUE + r.SIGMOID, inner)
        is_alone = len(pointwise) == 1 and not is_doubtful
        names = dict.fromkeys(pointwise if is_alone else (), Operator.ACTIVATION)
        return names | {products[0]: Operator.GATE_UP_PROJ, products[1]: Operator.DOWN_PROJ}
    # The last product may be the one whose name is not known.
    if re.match(r"G[.f]+\?", kernels.roles[products[-1] : span.stop]):
        return {}
    # Experts that have no known name would leave a router and shared experts in this form.
    if len(products) > 2 and is_doubtful:
        return {}
    before = sum(place < activations[0] for place in products)
    after = sum(place > activations[-1] for place in products)
    if (before, after) == (1, 2) and kernels.has(r.GLUE + r.FUSED, range(*products[-2:])):
        before, after = 2, 1  # gate, activation, up, their product, down
    if before + after < len(products) or not after <= before <= _MOST_LAUNCHES:
        return {}
    return (
        dict.fromkeys(products[:before], Operator.GATE_UP_PROJ)
        | dict.fromkeys(activations, Operator.ACTIVATION)
        | dict.fromkeys(products[before:], Operator.DOWN_PROJ)
    )


def _experts(kernels: Kernels, span: range) -> dict[int, Operator]:
    roles, chains = kernels.roles, kernels.chains(span)
    routed = kernels.places(_OF_EXPERTS, span)
    mlps = [mlp for chain in chains for mlp in _plain_mlps(roles, chain)]
    in_mlps = {place for mlp in mlps for place in mlp}
    loose = [place for place in kernels.places(r.PRODUCT, span) if place not in in_mlps]
    gates = kernels.places(r.GATE, span) or _shared_gates(kernels, chains, mlps, loose)
    loose = [place for place in loose if place not in gates]
    router = _router(kernels, routed[0], loose, may_be_gate=bool(mlps) and not gates)

    names: dict[int, Operator] = {}
    has_own_products = kernels.has(r.EXPERT_PRODUCT, span)
    for mlp in mlps:
        if mlp[0] < routed[0]:
            # Its first product may be the router, if none other is.
            names |= dict.fromkeys(mlp if router is not None else (), Operator.SHARED_EXPERTS)
        elif has_own_products:
            names |= dict.fromkeys(mlp, Operator.SHARED_EXPERTS)
        elif len(mlps) == 1 and mlp[-1] < routed[-1] and not kernels.has(r.UNKNOWN_ROLE, span):
            names |= dict.fromkeys(mlp, Operator.EXPERTS)
    if router is not None:
        names |= dict.fromkeys(gates, Operator.SHARED_EXPERTS) | {router: Operator.ROUTER}
    for chain in chains:
        moving = _around_experts(roles, chain, router)
        names |= {place: Operator.EXPERTS for place in moving if place not in in_mlps}
    return names


def _plain_mlps(roles: str, chain: list[int]) -> Iterable[list[int]]:
    for found in re.finditer(r"G[,.f]*a[.fq]*G", "".join(roles[place] for place in chain)):
        yield chain[found.start() : found.end()]


def _shared_gates(
    kernels: Kernels, chains: list[list[int]], mlps: list[list[int]], loose: list[int]
) -> list[int]:
    """Qwen scales its shared expert by the sigmoid of one more product, which follows it."""
    if len(mlps) != 1 or len(loose) != 2:
        return []
    chain = next(chain for chain in chains if mlps[0][0] in chain)
    rest = chain[chain.index(mlps[0][-1]) + 1 :]
    found = re.match(r"[,.]*(G),*(s)", "".join(kernels.roles[place] for place in rest))
    return [rest[found.start(1)], rest[found.start(2)]] if found else []


def _router(kernels: Kernels, routing: int, products: list[int], may_be_gate: bool) -> int | None:
    """The only product that can have fed the choice of experts."""
    earlier = [place for place in products if place < routing]
    on_stream = [place for place in earlier if kernels.streams[place] == kernels.streams[routing]]
    if len(candidates := on_stream or earlier) != 1:
        return None
    # The router may be a kernel with no known name.
    doubts = r.UNKNOWN_ROLE + r.SIGMOID if may_be_gate else r.UNKNOWN_ROLE * (len(products) > 1)
    stream = kernels.streams[candidates[0]]
    doubtful = kernels.places(doubts, range(candidates[0], routing))
    return None if any(kernels.streams[place] == stream for place in doubtful) else candidates[0]


def _around_experts(roles: str, chain: list[int], router: int | None) -> list[int]:
    """The small kernels that lead up to the experts' own, lie among them, or sum their output."""
    text = "".join(roles[place] for place in chain)
    own = [index for index, role in enumerate(text) if role in _OF_EXPERTS]
    if not own:
        return []
    small = r.SMALL + r.SAMPLING
    first, last = own[0], own[-1]
    lead = text[:first].rstrip(small)
    if lead.rstrip(r.PRODUCT_TAIL) and chain[len(lead.rstrip(r.PRODUCT_TAIL)) - 1] == router:
        first = len(lead)
    last += text[last + 1 : last + 2] in (r.SUM, r.REDUCTION)
    places: list[int] = []
    # Beside a product of no known use, a small kernel may be that product's.
    for found in re.finditer(r"[^tX]+", text[first : last + 1]):
        if r.PRODUCT not in found[0]:
            stretch = chain[first + found.start() : first + found.end()]
            places += [place for place in stretch if roles[place] in small + r.ACTIVATION]
    return places
