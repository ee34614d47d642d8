"""Helpers for the tests of `gpuprobe accept`."""

import json
import sys

from tests.support.common import run
from tests.support.real_servers import free_port

SMALL = ["--input-tokens", "20", "--output-tokens", "24", "--concurrency", "4"]
NO_KEYS = dict.fromkeys(("GPUPROBE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY"), "")


def mock_command(port=None, **behaviour):
    program = [sys.executable, "-m", "tests.support.programs.mock_server"]
    return [*program, json.dumps(behaviour), "--port", str(port or free_port())]


def accept(folder, *arguments, env=None):
    """The finished process, and the document that it left."""
    result = run("accept", "-o", folder, *SMALL, *arguments, env=NO_KEYS | (env or {}))
    assert "Traceback" not in result.stderr and result.returncode != 2, result.stderr
    assert max(map(len, result.stdout.splitlines())) <= 100 or "json" in arguments
    return result, saved(folder)


def saved(folder):
    return json.loads((folder / "accept.json").read_text())


def by_name(items, field):
    return {item["name"]: item[field] for item in items}
