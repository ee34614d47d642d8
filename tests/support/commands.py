"""Runs commands in this process, on traces made by tests.support.timelines."""

import json

from typer.testing import CliRunner

from gpuprobe import loading
from gpuprobe.cli import app
from gpuprobe.model.trace import Trace


def invoke(*arguments):
    """A GpuprobeError is raised, and not turned into an exit code."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def text_of(*arguments):
    return invoke(*arguments).stdout


def json_of(*arguments):
    return json.loads(text_of(*arguments, "--format", "json"))


def give_input(monkeypatch, *timelines, **facts):
    """Every path then reads as these."""
    monkeypatch.setattr(
        loading, "open_inputs", lambda *_: Trace([line.build() for line in timelines], **facts)
    )
