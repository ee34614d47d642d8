import pytest

from gpuprobe.loading import Input
from gpuprobe.model.selection import Choice
from tests.support.browser import chromium
from tests.support.commands import invoke
from tests.support.common import analysed, only_in_a_full_run, real_trace
from tests.support.html_pages import page_of


@pytest.fixture(scope="package")
def browser():
    only_in_a_full_run("pages in a browser")
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. When the test ends, it must have asked for nothing and logged nothing."""
    path = tmp_path / "report.html"

    def show(page, **options):
        path.write_bytes(page.encode())
        browser.open(path, **options)

    yield show
    if path.exists():  # A test that lacks its real trace has opened nothing.
        assert browser.complaints() == []
        assert browser.requests() == [path.as_uri()]


@pytest.fixture(scope="session")
def demo_page(built_once):
    """Of the demo's eight ranks, of which rank 5 is late."""

    def build(folder):
        invoke("demo", "--synthetic", "-o", folder / "demo")
        inputs = (folder / "demo/synthetic-tp8-graph.sqlite", "--model", folder / "demo")
        invoke("report", *inputs, "-o", folder / "page.html")

    only_in_a_full_run("pages in a browser")
    return (built_once("demo_page", build) / "page.html").read_text()


@pytest.fixture(scope="session")
def real_page():
    """Of 18 steps on one real GPU, with no finding."""
    return page_of(analysed(real_trace("kineto/vllm-full-decode-rtx3090.json.gz")))


@pytest.fixture(scope="session")
def long_page(request):
    only_in_a_full_run("pages in a browser")
    return page_of(Input([request.getfixturevalue("capped")], None, Choice()).summary)
