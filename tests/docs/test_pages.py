"""The manual's links lead somewhere, and what it repeats from elsewhere is the same there."""

import re
from urllib.parse import urlsplit

import pytest

from tests.docs.manual import PAGES, README, anchors_of, headings_of, links_of, name_of
from tests.support.common import ROOT


def is_broken(page, link):
    address = urlsplit(link)
    if address.scheme:
        return False
    target = page.parent / address.path if address.path else page
    if not target.exists():
        return True
    return bool(address.fragment) and address.fragment not in anchors_of(target)


def readme_section(title):
    return README.read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_resolves(page):
    assert [link for link in links_of(page) if is_broken(page, link)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", readme_section("Manual"), re.M)
    assert sorted(listed) == sorted(name_of(page) for page in PAGES if page != README)


def test_the_readmes_figures_are_the_measured_ones():
    figure = re.compile(r"\d[\d,.]* (?:[nµm]?s|[KMG]i?B)\b")
    headlines = set(figure.findall(readme_section("Figures")))
    assert headlines
    assert headlines <= set(figure.findall((ROOT / "docs/validation.md").read_text()))


def test_the_messages_in_troubleshooting_are_the_programs():
    headings = headings_of(ROOT / "docs/troubleshooting.md")
    quoted = [first.content for first, *rest in headings if first.tag == "code" and not rest]
    sources = "".join(source.read_text() for source in ROOT.glob("gpuprobe/**/*.py"))
    strings = re.sub(r'"\n\s*f?"', "", sources)  # Long messages are split over lines.
    assert quoted
    assert [message for message in quoted if message not in strings] == []
