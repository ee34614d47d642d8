"""The output that the docs show is what the commands print."""

import re

from tests.support.commands import text_of
from tests.support.common import ROOT


def test_the_walk_through_and_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo = text_of("demo", "--synthetic", "-o", "demo")
    assert (
        re.search("```\n(SYNTHETIC DATA.*?)```", (ROOT / "README.md").read_text(), re.S)[1] in demo
    )

    page = (ROOT / "docs/walk-through.md").read_text()
    blocks = re.findall(r"```console\n\$ gpuprobe (.*?)\n(.*?)```", page, re.S)
    assert len(blocks) >= 4
    for command, shown in blocks:
        printed = text_of(*command.split())
        assert all(part in printed for part in shown.split("...\n")), command
