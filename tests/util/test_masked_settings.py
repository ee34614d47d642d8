"""Of a command line and an environment, only what is known to be harmless is stored."""

import json
import shlex

import msgspec
import pytest

from gpuprobe.analysis.setup import Setup
from gpuprobe.analysis.setup_differences import list_differences, list_masked
from gpuprobe.engines.arguments import flatten, relevant_variables
from gpuprobe.model.manifest import kept_variables, read_manifest
from gpuprobe.upgrade.results.read import read_result
from gpuprobe.util.masking import find_secrets, mask_command
from tests.support.common import run


def stored(line):
    command = shlex.split(line)
    masked = mask_command(command, find_secrets(command, {}))
    assert mask_command(masked, find_secrets(masked, {})) == masked, "it is masked again when read"
    return masked


@pytest.mark.parametrize(
    "line",
    [
        "/opt/venv/bin/vllm serve meta-llama/Llama-3.1-8B-Instruct -tp 8 -O3 --enforce-eager",
        "vllm serve --enforce-eager Qwen/Qwen3-8B --max-model-len 32k --dtype=bfloat16 -q awq",
        "vllm serve --model /models/x --served-model-name a b --host 0.0.0.0 --port 8000",
        "vllm serve s3://bucket/m --load_format runai_streamer --kv-cache-dtype fp8_e4m3fnuz",
        """vllm serve m -cc '{"cudagraph_mode": "FULL", "custom_ops": ["+rms_norm"], "mode":3}'""",
        "vllm serve m -cc.cudagraph_mode=NONE --compilation-config.cudagraph_capture_sizes 1 2 4",
        """vllm serve m --speculative-config '{"method":"eagle3","model":"a/b","k":3}'""",
        """vllm serve m --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"both"}'""",
        "vllm serve m --tensor-par 2 --quant fp8 --attention-back FLASH_ATTN --tokenizer a/b",
        "vllm serve m --kv-cache-memory-bytes 12345678901 --seed 987654321 --new-thing 0.25",
        "vllm serve m --max-num-batched-tokens 8192 --lora-modules a=/x/a b=/x/b --new-thing off",
        "vllm serve m --revision 67dbeda456e68139f281c40831f9d12049d8fc11 --config conf.yaml",
        "python3 -m sglang.launch_server --model-path a/b --tp-size 8 --moe-a2a-backend deepep",
        "vllm serve m --all2all-backend pplx --disable-nccl-for-dp-synchronization",
        "vllm serve m --load-format fastsafetensors --kv-cache-dtype nvfp4_4over6",
        "vllm serve --allow-credentials -O3 --enable-request-id-headers a/b",
        "sglang serve --schedule-conservativeness 0.3 --nsa-prefill fa3 --torchao-config int8wo",
        "python /tmp/tmp1ezux30y/serve_qwen3moe.py",
        "python -c 'import server; server.run(port=80)'",
        "python -u /srv/app/serve.py --speculative-algorithm EAGLE3 --load-format dummy",
        "env -u NCCL_ALGO CUDA_VISIBLE_DEVICES=0,1 NCCL_P2P_LEVEL=SYS vllm serve m",
        "taskset -c 0-15 numactl --interleave=all vllm serve m",
        "srun --export=ALL,CUDA_VISIBLE_DEVICES=0 torchrun --nproc-per-node 8 run.py",
        "docker run --gpus all -e HF_TOKEN -e NCCL_DEBUG=INFO -p 80:80 vllm/vllm-openai:v0.9",
        """bash -lc 'source .venv/bin/activate && exec vllm serve "$MODEL" -tp 8 > out.log 2>&1'""",
    ],
)
def test_ordinary_settings_are_kept(line):
    assert stored(line) == shlex.split(line)


@pytest.mark.parametrize("secret", ["xS3CR3Tx", "hunter", "73918264", "aGk0/S3+x==", "p@s:s#1"])
@pytest.mark.parametrize(
    "words",
    [
        "--apikey @",
        "--api-k=@",
        "--api_key one @",
        "--never-heard-of 1 @",
        "--kv-transfer-config.kv_connector_extra_config.anything @",
        """--kv-transfer-config '{"kv_connector_extra_config":{"any":["@"]}}'""",
        """--additional-config='{"keys": {"@": "ann"}}'""",
        """--additional-config '{"mode": "@ @", "mode": 1}'""",
        """--additional-config '{"cut": "@'""",
        "@",
        "--enforce-eager @",
        "--dtype auto @",
        "-p@",
        "-H 'X-Anything: @'",
        "--tokenizer https://ann:@@hub/m",
        "--tokenizer 'https://hub/m?anything=@'",
        "redis://:@@cache:6379",
        "env ANYTHING=@ vllm",
        "docker run -e ANYTHING=@ --env=OTHER=@",
        """sh -c 'A=@ vllm --x "@"; echo @ | login; cat <<E\n@\nE # @'""",
        """sh -c "bash -c 'vllm serve m --x=@'" """,
        """python -c 'login("@") # @'""",
        "python serve.py -c @",
    ],
)
def test_all_else_is_masked(words, secret):
    line = words.replace("@@", "@\0").replace("@", secret).replace("\0", "@")
    masked = " ".join(stored(f"vllm serve a/b {line} -tp 8"))
    assert secret not in masked and secret[-4:] not in masked
    assert masked.startswith("vllm serve a/b ") and masked.endswith(" -tp 8")


@pytest.mark.parametrize("key", ["1234", "true", "auto", "vllm", "-x9", "--Dashes", "/a/b.py"])
@pytest.mark.parametrize("flag", ["--api-key", "--api", "--hf-tok", "--x.auth", "--db-password"])
def test_under_a_credentials_name_nothing_is_harmless(flag, key):
    assert stored(f"vllm serve m {flag} {key} -tp 8")[3:] == [flag, "***", "-tp", "8"]
    assert stored(f"vllm serve m {flag}={key}")[3:] == [f"{flag}=***"]


def test_what_is_harmless_beside_a_secret_stays():
    config = '{"kv_role":"kv_both","extra":{"auth":1234,"port":80}}'
    *_, model, _, masked = stored(f"vllm serve https://ann:pw@hub/a/b?t=x --kv-config '{config}'")
    assert model == "https://***@hub/a/b?***"
    assert json.loads(masked) == {"kv_role": "kv_both", "extra": {"auth": "***", "port": 80}}


def test_the_model_may_follow_a_token():
    assert stored("vllm serve --hf-token hunter a/b")[2:] == ["--hf-token", "***", "a/b"]


def test_a_field_whose_name_looks_random_is_masked():
    fields = {"users.x9S3CR3Tx7q": 1, "all2all_backend": "pplx", "schedule_conservativeness": 1}
    assert list(flatten(fields)) == ["all2all_backend", "schedule_conservativeness", "users.***"]


def test_a_wrappers_arguments_do_not_hide_the_settings_that_they_become():
    secrets = find_secrets(["./run.sh", "Qwen/Qwen3-8B", "--attn", "flashinfer"], {})
    settings = {"attention_backend": "flashinfer", "model": "Qwen/Qwen3-8B"}
    assert flatten(settings, secrets) == settings


def test_the_launcher_and_the_workers_mask_variables_alike():
    kept = {
        "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1",
        "NCCL_SOCKET_IFNAME": "^docker0,lo",
        "NCCL_ALGO": "allreduce:tree;^Ring",
        "NCCL_DEBUG_SUBSYS": "INIT,GRAPH",
        "NCCL_NET": "AWS Libfabric",
        "NCCL_TOPO_FILE": "/opt/topo.xml",
        "NCCL_BUFFSIZE": "8388609",
        "NCCL_IB_PKEY": "1",
        "NCCL_NEW_SWITCH": "1",
        "CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
    }
    hidden = {"NCCL_AUTH": "1234", "NCCL_ANYTHING": "word", "NCCL_OTHER": "73918264"}
    expected = kept | dict.fromkeys(hidden, "***")
    assert kept_variables(kept | hidden, []) == relevant_variables(kept | hidden, []) == expected


def test_what_an_older_release_stored_is_not_shown(record, tmp_path):
    folder = record("""
        import gpuprobe
        from gpuprobe.engines.native import recorder
        recorder().facts(arguments={"extra.any": "T3RC3S"[::-1], "dtype": "half"})
        recorder().facts(environment={"VLLM_ANY": "T3RC3S"[::-1]})
        with gpuprobe.step("decode"): pass
        """)
    old = json.loads((folder / "manifest.json").read_text())
    old |= {"command": ["vllm", "--apikey", "S3CR3T"], "environment": {"NCCL_AUTH": "S3CR3T"}}
    old["earlier_starts"] = [old | {"earlier_starts": []}]
    (folder / "manifest.json").write_text(json.dumps(old))
    assert "S3CR3T" not in repr(read_manifest(folder))
    report = run("report", folder, "--format", "json").stdout
    setup = json.loads(report)["setup"]
    assert "S3CR3T" not in report and setup["arguments"] == {"extra.any": "***", "dtype": "half"}

    setup |= {"command": old["command"], "arguments": {"extra.any": "S3CR3T"}}
    result = {"document": "acceptance", "verdict": "passed", "message": "", "warm": False}
    result |= {"rows": [], "correctness": "passed", "answers": [], "setup": setup}
    (tmp_path / "accept.json").write_text(json.dumps({"schema": 1} | result))
    assert b"S3CR3T" not in msgspec.json.encode(read_result(tmp_path / "accept.json"))


@pytest.mark.parametrize(
    ("old", "new", "differing", "masked"),
    [
        ("--odd one", "--odd two", [], ["--odd"]),
        ("--odd one", "--odd 5", [], ["--odd"]),
        ("--odd one", "", ["--odd"], []),
        ("--hf-token one", "--hf-token two", [], []),
        ("""--odd '{"a":[1],"b":"x"}'""", """--odd '{"a":[1],"b":"y"}'""", [], ["--odd"]),
        ("""--odd '{"a":[1],"b":"x"}'""", """--odd '{"a":[2],"b":"x"}'""", ["--odd"], []),
    ],
)
def test_diff_takes_a_masked_value_for_unknown(old, new, differing, masked):
    setups = [Setup(command=stored(f"vllm serve m {flags}")) for flags in (old, new)]
    assert [difference.name for difference in list_differences(*setups)] == differing
    assert list_masked(*setups) == masked
