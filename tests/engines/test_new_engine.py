"""A third engine needs only its own folder and a row in known.py, as CONTRIBUTING.md says."""

import json
import subprocess

from tests.support.common import python

WITH_A_TOY = r"""
import re
from gpuprobe.engines.known import ENGINES
from gpuprobe.engines.logs.dialect import CLOCK, Dialect
from gpuprobe.engines.logs.rules import Rule, moves
from gpuprobe.engines.logs.start import Stage
from gpuprobe.engines.traits import Traits

class ToyDialect(Dialect):
    name = "toy"
    rules = (
        Rule("toy starts", moves("began"), "toy", Stage.ANY, opens=True),
        Rule("toy is up", moves("came up", "ready"), "toy"),
    )
    header, header_sign, interleaved = rf"<(?P<stamp>[\d-]{{10}} {CLOCK})> ", b"<20", "> .*<20"
    entry_frame = re.compile(' *File "bin/toy"')
    statistics, running_sign = re.compile(r"(?P<engine>)running=(\d+)"), b"running="
    setting_names = {}

    def describe_graphs(self, start, bars):
        return None

class Toy(Traits):
    name, title, front_end, dialect = "toy", "Toy", "toy serve", ToyDialect()

ENGINES["toy"] = Toy()
from gpuprobe.cli import main
main()
"""


def test_its_log_is_read(tmp_path):
    log = tmp_path / "toy.log"
    lines = ["00> toy starts", "30> toy is up", "40> running=3"]
    log.write_text("".join(f"<2026-01-01 10:00:{line}\n" for line in lines))
    command = [*python(WITH_A_TOY), "report", log, "--format", "json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["engine"]["name"], report["log"]["phase"]) == ("toy", "serving")
