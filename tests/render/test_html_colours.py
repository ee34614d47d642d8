"""The page's colours, in light and dark, and as people with colour blindness see them."""

import re
from itertools import combinations

import pytest
from coloraide import Color

from gpuprobe.analysis.summary.headlines import HEADLINES
from tests.support.common import ROOT

STYLE = (ROOT / "gpuprobe/render/html/static/page.css").read_text()
# In CIEDE2000, where about 2 can just be told apart side by side.
CLEARLY_DIFFERENT = 12


@pytest.fixture(params=[1, 2], ids=["light", "dark"])
def colours(request):
    found = re.findall(r"--(\w+): light-dark\((#\w+), (#\w+)\)", STYLE)
    return {row[0]: Color(row[request.param]) for row in found}


def test_text_has_the_contrast_that_wcag_asks(colours):
    for text in ("ink", "soft", "link", "good", "bad", "caution"):
        for ground in ("page", "panel", "notice"):
            assert colours[text].contrast(colours[ground]) >= 4.5, (text, ground)


def test_marks_have_the_contrast_that_wcag_asks(colours):
    for name in HEADLINES:
        assert colours[name].contrast(colours["page"]) >= 3, name


@pytest.mark.parametrize("deficiency", [None, "protan", "deutan", "tritan"])
def test_every_two_parts_of_a_step_look_different(colours, deficiency):
    seen = {
        name: colours[name].filter(deficiency).fit("srgb") if deficiency else colours[name]
        for name in HEADLINES
    }
    distances = {(a, b): seen[a].delta_e(seen[b], method="2000") for a, b in combinations(seen, 2)}
    assert not {pair: found for pair, found in distances.items() if found < CLEARLY_DIFFERENT}
