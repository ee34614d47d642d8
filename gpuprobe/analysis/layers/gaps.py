"""Divides the kernels between two mixers into blocks, at the norms of the residual stream."""

import re
from functools import lru_cache

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels, block_of
from gpuprobe.analysis.layers.feed_forward import looks_like_feed_forward, read_feed_forward
from gpuprobe.analysis.layers.mixers import Core, read_input, read_output
from gpuprobe.model.weights import Mixer

_BETWEEN_NORMS = re.compile(f"[^{r.NORMS}]+")
_WORK = r.PRODUCT + r.ROUTING + r.EXPERT_PRODUCT
_OUTLINE = _WORK + r.ACTIVATION
# Where a norm is missing or has no known name, only the plainest forms tell the blocks apart.
_AFTER_OUTPUT = re.compile(r"G(GaG|G[tX][tXa]*)G?")
# A router, its choice and the experts, between two norms and with no product of a known name.
_BESIDE = f"[^{r.NORMS}{_WORK}?]*"
_NAMELESS_EXPERTS = re.compile(rf"[{r.NORMS}]+((?:{_BESIDE}\?){{3,}}{_BESIDE})[{r.NORMS}]")
_BEFORE_INPUT = re.compile(r"(GaG|G[tX][tXa]*)G")


@lru_cache(maxsize=1024)
def read_gap(kernels: Kernels, before: Mixer | None, after: Core | None) -> tuple[Block, ...]:
    """`before` is None at the start of a step, and `after` at its end."""
    spans = [range(*found.span()) for found in _BETWEEN_NORMS.finditer(kernels.roles)]
    spans = [span for span in spans if kernels.has(_WORK, span)]
    output = None
    if before and spans:
        output, spans = _take_output(kernels, spans, before, has_next=after is not None)
    if output and (nameless := _NAMELESS_EXPERTS.match(kernels.roles, output.stop)):
        spans.insert(0, range(*nameless.span(1)))
    whole = range(len(kernels.roles))
    may_end_in_product = after.mixer != "mla" if after else kernels.has(r.SAMPLING, whole)
    if spans and may_end_in_product:
        spans[-1:] = _split_last(kernels, spans[-1])

    blocks: list[Block] = []
    for index, span in enumerate(spans):
        is_input = after is not None and index == len(spans) - 1
        is_expected = output is not None and index == 0 and not is_input
        found = read_feed_forward(kernels, span, is_expected)
        # It may hold a projection of the mixer beside it.
        holds_output = before is not None and output is None and _adjoins(span, index, before)
        if found and (holds_output or is_input):
            found.names = {}
        blocks.append(found or block_of(kernels, Job.OTHER, span, {}))
    if before:
        blocks = _with_head(kernels, blocks, is_last=after is None)
    # A lone block that a norm follows may be this layer's, if the next has lost its projection.
    is_lone = before and len(blocks) == 1 and blocks[0].span.stop < len(kernels.roles)
    if after and not is_lone:
        blocks = _with_input(kernels, blocks, after)
    if before and output is not None:
        # An MLP whose kernels are not known still shows that the output ends before it.
        is_whole = bool(blocks) and blocks[0].job not in (Job.INPUT, Job.HEAD)
        blocks.insert(0, read_output(kernels, output, before, is_whole))
    return tuple(blocks)


def _adjoins(span: range, index: int, mixer: Mixer) -> bool:
    """Linear attention normalises its output before it projects it."""
    return span.start == 0 or (index == 0 and mixer == "linear")


def _take_output(
    kernels: Kernels, spans: list[range], mixer: Mixer, has_next: bool
) -> tuple[range | None, list[range]]:
    first = spans[0]
    if not _adjoins(first, 0, mixer):
        return None, spans
    if looks_like_feed_forward(kernels, first):
        # Attention and the MLP run side by side, from one norm.
        if mixer == "mla" or not _AFTER_OUTPUT.fullmatch(kernels.outline(_OUTLINE, first)):
            return None, spans
        cut = _start_of_product(kernels, kernels.places(r.PRODUCT, first)[1])
        return range(first.start, cut), [range(cut, first.stop), *spans[1:]]
    if has_next and len(spans) == 1:
        return None, []
    return first, spans[1:]


def _split_last(kernels: Kernels, span: range) -> list[range]:
    if not _BEFORE_INPUT.fullmatch(kernels.outline(_OUTLINE, span)):
        return [span]
    beyond = range(span.stop, len(kernels.roles))
    if beyond and not kernels.has(r.ROPE, beyond):
        return [span]
    cut = _start_of_product(kernels, kernels.places(r.PRODUCT, span)[-1])
    return [range(span.start, cut), range(cut, span.stop)]


def _start_of_product(kernels: Kernels, product: int) -> int:
    return len(kernels.roles[:product].rstrip(r.QUANTISE))


def _with_head(kernels: Kernels, blocks: list[Block], is_last: bool) -> list[Block]:
    """A pass ends where a product after an MLP is followed by sampling, or by new tokens."""
    for index, block in enumerate(blocks):
        if not index or block.job == Job.EXPERTS:
            continue
        is_final = is_last and index == len(blocks) - 1 and block.job == Job.OTHER
        product = kernels.roles.find(r.PRODUCT, block.span.start)
        goes_on = kernels.has(r.SAMPLING + r.EMBEDDING, range(product, block.span.stop))
        if not (is_final or (goes_on and blocks[index - 1].is_feed_forward)):
            continue
        # The sampler ends before the next pass has begun to compute.
        beyond = re.compile(f"[{r.PRODUCT}{r.EMBEDDING}]").search(kernels.roles, product + 1)
        end = min(beyond.start(), block.span.stop) if beyond else len(kernels.roles)
        end = max(kernels.places(r.SAMPLING, range(product, end)), default=product) + 1
        end = len(kernels.roles) - len(kernels.roles[end:].lstrip(r.PRODUCT_TAIL))
        head = Block(Job.HEAD, range(block.span.start, end), 1)
        rest = block_of(kernels, Job.OTHER, range(end, max(end, block.span.stop)), {})
        return [*blocks[:index], head, *[rest] * bool(rest.products), *blocks[index + 1 :]]
    return blocks


def _with_input(kernels: Kernels, blocks: list[Block], core: Core) -> list[Block]:
    first = len(blocks)
    while first and blocks[first - 1].job == Job.OTHER:
        first -= 1
    if first == len(blocks):
        return blocks
    found = read_input(kernels, [block.span for block in blocks[first:]], core)
    return [*(block for block in blocks if block.span.start < found.span.start), found]
