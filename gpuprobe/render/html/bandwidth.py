"""The bars of the bandwidth chart, worded as in the table of operators."""

import msgspec

from gpuprobe.analysis.roofline.result import Model, OperatorCost
from gpuprobe.render.html.wording import bandwidth_texts


class Bar(msgspec.Struct):
    name: str
    ns: float | None
    least: float | None  # bytes a second
    most: float | None
    caveat: str | None
    rate_text: str
    share_text: str


class Bandwidth(msgspec.Struct):
    peak: float
    bars: list[Bar]


def bandwidth_chart(model: Model) -> Bandwidth | None:
    """None if it would be empty. An operator that reads only activations has no bar."""
    caveat = "above_peak" if (model.share_of_peak or 0) > 1 else None
    bars = [
        _bar("Whole step", None, caveat, model),
        *(_bar(cost.name, cost.ns_per_step, cost.caveat, cost) for cost in model.operators),
    ]
    bars = [bar for bar in bars if bar.rate_text]
    if not model.peak_bytes_per_s or all(bar.least is None for bar in bars):
        return None
    return Bandwidth(model.peak_bytes_per_s, bars)


def _bar(name: str, ns: float | None, caveat: str | None, of: Model | OperatorCost) -> Bar:
    return Bar(name, ns, of.bytes_per_s, of.most_bytes_per_s, caveat, *bandwidth_texts(of))
