"""A run folder is private, and holds no key or token."""

import json
import stat

import pytest

from gpuprobe.live.log_saver import masked
from gpuprobe.record.frames import SHORTENED
from gpuprobe.record.relay import LONGEST_LINE, WholeLines
from gpuprobe.util.masking import find_secrets, mask_command, mask_text
from tests.support.common import python, run


def test_secrets_in_a_command_are_masked_and_settings_are_not():
    command = "env HF_TOKEN=a vllm --api-key b c --max-num-batched-tokens 9 --hf-token=d -tp 8"
    masked = (
        "env HF_TOKEN=*** vllm --api-key *** *** --max-num-batched-tokens 9 --hf-token=*** -tp 8"
    )
    assert mask_command(command.split()) == masked.split()
    script = ["sh", "-c", "X=1 HF_TOKEN=a vllm --api-key 'b c' --tokenizer t"]
    assert mask_command(script)[2] == "X=1 HF_TOKEN=*** vllm --api-key *** --tokenizer t"


@pytest.mark.parametrize("keys", ["S3CR3T1 S3CR3T2", "\\\n  S3CR3T1 \\\n  'S3CR3T2'", "\tS3CR3T1"])
def test_every_key_in_a_script_is_masked(keys):
    command = ["sh", "-c", f"vllm --api-key {keys} && echo finished"]
    masked = mask_command(command, find_secrets(command, {}))[2]
    assert "S3CR3T" not in masked and masked.endswith("&& echo finished")


@pytest.mark.parametrize(
    "line",
    [
        "non-default args: {'api_key': ['S3CR3T', 'S3CR3T'], 'port': 8000}",
        "ServerArgs(api_key='S3CR3T', admin_api_key=\"S3CR3T\", port=8000)",
        '{"hf_token": "S3CR3T", "port": 8000}',
        '{"s3_secret_access_key":  "S3CR3T", "port": 8000}',
        '"{\\"password\\": \\"S3CR3T\\"}" 8000',
        "Authorization: Bearer S3CR3T.S3CR3T port 8000",
        "GET /v1/models?apikey=S3CR3T&port=8000",
        "redis://user:S3CR3T@cache:8000",
        "['vllm', '--api-key', 'S3CR3T', '--port', '8000']",
        f"--api-key{' ' * 100}S3CR3T --port 8000",
        "+ exec vllm serve --api-key S3CR3T --port 8000",
        f"using hf_{'S3CR3T' * 6} and sk-{'S3CR3T' * 4} on 8000",
    ],
)
def test_secrets_in_output_are_masked(line):
    masked = mask_text(line)
    assert "S3CR3T" not in masked and "8000" in masked


@pytest.mark.parametrize(
    "line",
    [
        "max_num_batched_tokens=8192, api_key=None, eos_token='</s>', tokenizer=auto",
        "Decode batch, #running-req: 1, #token: 44, token usage: 0.02, cuda graph: True",
        "Prefill batch, #new-seq: 1, #new-token: 7, #cached-token: 0",
        "Time per output token: 12 ms; see http://127.0.0.1:8000/docs",
        "KeyError: 'model'",
    ],
)
def test_ordinary_output_is_kept(line):
    assert mask_text(line) == line


@pytest.mark.parametrize("line", ["keys: api_key=['S3CR3T',", f'"key": "{"x " * 2000}S3CR3T"'])
def test_an_open_list_and_a_long_value_are_masked_whole(line):
    assert "S3CR3T" not in mask_text(f"{line}\nport 8000")
    assert mask_text(f"{line}\nport 8000").endswith("\nport 8000")


@pytest.mark.parametrize("shift", range(1, 60, 7))
def test_a_huge_line_is_never_cut_so_as_to_show_a_secret(shift):
    batches = []
    lines = WholeLines(batches.append)
    text = b"x" * (LONGEST_LINE - shift) + b" S3CR3T-as-given api_key='S3CR3T of several words' "
    for piece in (text, b"y" * 100, b" --api-key ", b"S3CR3T\nnext\n"):
        lines.add(piece)
    saved = masked(b"".join(batches), ["S3CR3T-as-given"])
    assert saved.lstrip(b"x") == SHORTENED + b"next\n"


def test_no_file_of_a_run_holds_a_secret_and_the_terminal_sees_everything(tmp_path):
    program = python("""
        import os, sys, time
        print("given", sys.argv[2], "and", os.environ["HF_TOKEN"], flush=True)
        os.write(1, b"\\xff secret: 0ne-in")
        time.sleep(0.2)
        os.write(1, b"-two-writes")
        """)
    env = {"HF_TOKEN": "fr0m-the-environment", "PRIVATE": "unlisted", "NCCL_DEBUG": "INFO"}
    env["NCCL_PLUGIN_KEY"] = "k3y"
    tmp_path.chmod(0o755)
    command = [*program, "--api-key", "fr0m-the-command"]
    result = run("record", "-o", tmp_path, *command, env=env, errors="replace")
    assert result.stdout.startswith("given fr0m-the-command and fr0m-the-environment\n")
    assert (tmp_path / "output.log").read_bytes() == b"given *** and ***\n\xff secret: ***"
    kept = json.loads((tmp_path / "manifest.json").read_text())["environment"]
    assert (kept["NCCL_DEBUG"], kept["NCCL_PLUGIN_KEY"]) == ("INFO", "***")
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert not [word for word in (b"fr0m", b"unlisted", b"k3y") if word in file.read_bytes()]
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
