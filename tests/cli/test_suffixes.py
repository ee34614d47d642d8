"""No file is written in another format than its name says."""

import pytest

from gpuprobe.util.errors import InputError
from tests.support.commands import give_input, invoke, text_of
from tests.support.served_steps import in_lockstep


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ("report . -o r.md", "### gpuprobe report"),
        ("report . -o r.MARKDOWN", "### gpuprobe report"),
        ("report . -o r.2026-12-31", "Input:"),
        ("report . --format text -o r.csv", "Input:"),
        ("steps . -o r.csv", "rank,index,"),
        ("steps . -o r.json", '{"schema"'),
        ("steps . --format csv -o r.json", "rank,index,"),
        ("diff . . -o r.markdown", "### gpuprobe diff"),
    ],
)
def test_the_suffix_gives_the_format_unless_the_option_does(
    monkeypatch, tmp_path, arguments, start
):
    give_input(monkeypatch, *in_lockstep({}, {}))
    assert text_of(*arguments.split()) == ""
    assert (tmp_path / arguments.split()[-1]).read_text().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("report absent -o r.csv", "one of .txt, .json, .md, .html, .pftrace, or give --format"),
        ("report absent -o r.json.gz", "does not write .gz files"),
        ("time absent -o r.pdf", "`time` does not write .pdf files"),
        ("steps absent -o r.md", "one of .txt, .json, .csv, or"),
        ("diff absent absent -o r.csv", "one of .txt, .json, .md, .html, or"),
        ("allreduce -o r.csv", "end the name in .json"),
        ("accept -o r.json -- true", "names a folder"),
        ("selftest -o r.json", "names a folder"),
        ("demo --synthetic -o r.html", "names a folder"),
    ],
)
def test_a_format_that_the_command_lacks_is_refused_before_any_work(tmp_path, arguments, remedy):
    with pytest.raises(InputError, match=remedy):
        invoke(*arguments.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demo_in_markdown():
    text = text_of("demo", "--synthetic", "-o", "demo", "--format", "markdown")
    assert text.count("### gpuprobe report") == text.count("**SYNTHETIC DATA") == 2
