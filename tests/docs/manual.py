"""The manual's pages, parsed as GitHub shows them."""

import re

from markdown_it import MarkdownIt

from tests.support.common import ROOT

README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens_of(text):
    return MarkdownIt().enable("table").parse(text)


def links_of(page):
    inline = [child for token in tokens_of(page.read_text()) for child in token.children or []]
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def headings_of(page):
    """Each as its inline tokens."""
    tokens = tokens_of(page.read_text())
    return [tokens[i + 1].children for i, t in enumerate(tokens) if t.type == "heading_open"]


def anchors_of(page):
    titles = ("".join(part.content for part in heading) for heading in headings_of(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
