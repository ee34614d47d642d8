"""The README and the guides show what the commands print.

After a change of wording, `GPUPROBE_REWRITE_DOCS=1 pytest -n0 tests/docs` rewrites their output in
place. Read the diff then, since the prose around a block may need to follow.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time

import pytest
import typer

from gpuprobe.cli import app
from tests.docs.manual import README, name_of, tokens_of
from tests.docs.transcripts import excerpt, refreshed
from tests.support.commands import invoke
from tests.support.common import ROOT

GUIDES = ROOT / "docs/guides"
CHECKED = [README, ROOT / "docs/troubleshooting.md", *sorted(GUIDES.rglob("*.md"))]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides") / "samples"
    shutil.copytree(GUIDES / "samples", folder, ignore=shutil.ignore_patterns("demo"))
    invoke("demo", "--synthetic", "-o", folder / "demo")
    return folder


@pytest.fixture
def in_samples(samples, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(samples)
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("page", CHECKED, ids=name_of)
def test_the_output_shown_is_what_is_printed(page, in_samples):
    now = refreshed(page.read_text())
    if os.environ.get("GPUPROBE_REWRITE_DOCS"):
        page.write_text(now)
    assert page.read_text() == now, "GPUPROBE_REWRITE_DOCS=1 rewrites the page"


@pytest.mark.parametrize("page", CHECKED, ids=name_of)
def test_commands_shown_without_output_have_real_options(page):
    commands = typer.main.get_command(app).commands
    script = "".join(block.content for block in tokens_of(page.read_text()) if block.info == "sh")
    subprocess.run(["sh", "-n"], input=script, text=True, check=True)
    assert not re.search(r"^(\$ |[A-Z ]{6,}:)", script, re.M), "output belongs in a `console` block"
    for name, rest in re.findall(r"\bgpuprobe (\w+)(.*?)(?: -- |[|>&)#]|$)", script, re.M):
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in shlex.split(rest) if word.startswith("-")} <= options


@pytest.mark.parametrize(
    ("true", "wrong"),
    [("7.3 ms", "7.4 ms"), ("$?\n1", "$?\n0"), ("\nFindings\n", "\nFindings\n- A made-up line.\n")],
)
def test_a_wrong_block_is_put_right(true, wrong, in_samples):
    page = refreshed((GUIDES / "graph-replay.md").read_text())
    assert true in page
    assert refreshed(page.replace(true, wrong)) == page


@pytest.mark.parametrize(
    "block",
    ["```\nPROVEN\n```", "    PROVEN", "```console\nPROVEN\n```", "```console\n$ ls\nrun\n```"],
)
def test_a_block_that_cannot_be_checked_is_refused(block):
    with pytest.raises(AssertionError):
        refreshed(block)


@pytest.mark.parametrize(
    ("shown", "true"),
    [
        (["a", "c", "..."], ["a", "b", "c"]),
        (["b", "..."], ["...", "b", "..."]),
        (["a", "...", "b", "c", "..."], ["a", "b", "c"]),
        (["...", "c", "...", "a"], ["...", "c"]),
    ],
)
def test_every_omission_is_marked_and_the_order_is_kept(shown, true):
    assert excerpt(["a", "b", "c"], shown) == true


def test_a_reworded_sentence_is_shown_whole():
    printed = ["Heading.", "Quite other words come first, and", "  the end stays.", "More."]
    assert excerpt(printed, ["...", "So the end stays.", "..."]) == ["...", *printed[1:3], "..."]
