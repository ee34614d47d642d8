"""`run` forks a gpuprobe with all its modules loaded, which would hide a circular import."""

import pytest

from tests.support.common import run
from tests.support.recordings import unpack_sample

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        ("verify run", 0),
        ("report missing", 2),
        pytest.param("report run", 0, marks=slow),
        pytest.param("steps run --format csv", 0, marks=slow),
        pytest.param("steps run --index 3", 0, marks=slow),
        pytest.param("diff run run", 0, marks=slow),
        pytest.param("time run", 2, marks=slow),
        pytest.param("doctor run/manifest.json", 2, marks=slow),
    ],
)
def test_a_new_interpreter_answers_as_the_fork_does(tmp_path, arguments, exit_code):
    unpack_sample(3, tmp_path)
    new, forked = (run(*arguments.split(), cwd=tmp_path, fresh=fresh) for fresh in (True, False))
    assert new.args[1:3] == ["-m", "gpuprobe"] != forked.args[1:3]
    assert (new.returncode, forked.returncode) == (exit_code, exit_code), new.stderr
    assert (new.stdout, new.stderr) == (forked.stdout, forked.stderr)
    assert "Traceback" not in new.stderr
