"""Credentials are masked in a log however they are spelled, and the log still reads the same."""

import json

import pytest

from gpuprobe.readers.logs import ServerLog
from gpuprobe.util.masking import find_secrets, mask_text

V = "xS3CR3Tx"


@pytest.mark.parametrize(
    "line",
    [
        f"authorization: bearer {V}",
        f"sent BEARER  {V}",
        f"Proxy-Authorization: basic {V}==",
        f"Authorization: Token {V}",
        f"got Basic {V}",
        f"headers=[(b'host', b'h'), (b'authorization', b'Bearer {V}')]",
        f"[('x-api-key', '{V}')]",
        f'[["api-key","{V}"]]',
        f"Headers({{'X-Api-Key': '{V}', 'cookie': 'a=1; session={V}'}})",
        f"{{b'x-auth-token': b'{V}'}}",
        f"b'GET / HTTP/1.1\\r\\nx-api-key: {V}\\r\\n'",
        f"api_key=SecretStr('{V}') auth=('ann', '{V}')",
        f"os.environ['HF_TOKEN'] = '{V}'",
        json.dumps(json.dumps(json.dumps({"password": f'a"b {V}'}))),
        f"password='it\\'s {V}'",
        f"\x1b[33mapi_key\x1b[0m=\x1b[32m'{V}'\x1b[0m",
        f"Bearer \x1b[1m{V[:3]}\x1b[0m{V[3:]}",
        json.dumps(f"token=\x1b[1m{V}"),
        *(f"postgres://ann:a{odd}{V}@db:5432/x" for odd in "/#?@:'\"%,)"),
        f"https://{V}@github.com/a/b and redis://:{V}@cache",
        f"https://ann@example.com:{V}@proxy",
        f"PGPASSWORD={V} MYSQL_PWD={V} DB_PASS={V} clientSecret: {V}",
        f"password=a,b&c){V}",
        f"Server=db;Pwd={V};Port=1",
        f"AWS_ACCESS_KEY_ID={V} API_KEY_2={V}",
        f"NCCL INFO NCCL_AUTH set by environment to {V}",
        f"--api-k {V} --a.b.password {V} --apikey={V}",
        f"['--api-key', 'one', '{V}', '--port', '1']",
        f"curl -u ann:{V}",
        f"Cookie: a=1; session={V}",
        *(f"Authorization: {scheme} {V}" for scheme in ("NTLM", "Key", "OAuth", "SharedKey")),
        f"( 'api-key' ,  '{V}' ) (b'x-auth', bytearray(b'{V}'))",
        f'{{"name": "HF_TOKEN", "value": "{V}"}}',
        f'"auth": {{"a": {{"b": 1}}, "c": "{V}"}}',
        f"postgres://ann:a {V}@db redis://ann:123,{V}@db amqp:\\/\\/ann:{V}@db https://{V}:@hub",
        *(f"PGPASSWORD={odd}{V}=x" for odd in ("a,", "a&", "a(b)", "[a]", 'a"', "$'")),
        f"+ PGPASSWORD='a'\\''{V}' password=a(b){V}",
        f"HF_TOKEN_PROD={V} GITHUB_PAT={V} pwd={V} passcode: {V} {{'pass': '{V}'}}",
        f"{'HF_TOKEN':40} = {V}",
        *(
            f"{words} {V}"
            for words in ("Using API key", "password is", "key provided:", "| token |")
        ),
        f"SECRET=['a', '{V}'] PASSWORD={{'a': '{V}'}}",
        f"--api-key one {V}",
        f"curl --user 'ann:{V}'",
        *(f"using {start}{V * 4}" for start in ("ghp_", "github_pat_", "xoxb-", "AIza", "eyJ")),
        f"-----BEGIN RSA PRIVATE KEY-----\n{V * 8}\n{V}==\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_is_masked_by_what_stands_around_it(line):
    masked = mask_text(f"first\n{line} then\nport 8000\n")
    assert "CR3T" not in masked and masked.count("\n") == line.count("\n") + 3
    assert masked.startswith("first\n") and masked.endswith("\nport 8000\n")
    assert mask_text(masked) == masked


@pytest.mark.parametrize(
    "line",
    [
        "\x1b[32mINFO\x1b[0m basic checks passed; missing bearer token",
        "Decode batch, #full token: 12, #swa token: 3, full token usage: 0.1",
        "{'post_grad_custom_post_pass': <Pass>, 'hf_token': None, 'tokenizer': 'a/b'}",
        '{"url":"http://localhost:8000","by":"ann@example.com"}',
        "see https://example.com/@ann and tcp://10.0.0.1:5555/a@b",
        '{"message": "Bad token:", "code": 1}',
        "if key == other: std::map<Key::Type> --max-num-batched-tokens 8 --api-key --port 80",
        "Missing key model.layers.0.w13_weight, rkey 0x1234abcd, the token is unknown",
        "MAX_TOKEN_NUM=64 PWD=/srv http://localhost:8000 is ann@example.com's",
        "task-scheduler-with-a-rather-long-name",
    ],
)
def test_what_only_looks_like_one_is_kept(line):
    assert mask_text(line) == line


def test_a_variables_password_ends_with_the_string_that_holds_it():
    line = json.dumps({"env": [f"PGPASSWORD=a,{V}=", "A=1"], "said": f"DB_PASS={V}\nnext"})
    assert json.loads(mask_text(line)) == {
        "env": ["PGPASSWORD=***", "A=1"],
        "said": "DB_PASS=***\nnext",
    }


def test_a_masked_line_of_json_is_still_json():
    line = {"message": json.dumps({"api_key": [V], "tp": 2}), "token": V, "level": "INFO"}
    masked = json.loads(mask_text(json.dumps(line)))
    assert json.loads(masked.pop("message")) == {"api_key": ["***"], "tp": 2}
    assert masked == {"token": "***", "level": "INFO"}


@pytest.mark.parametrize(
    ("command", "environment", "line"),
    [
        (["--api-k", "swordfish"], {}, "no swordfish here"),
        (["--api-key", "73918264"], {}, "no 73918264 here"),
        (["--anything", V], {}, f"no {V} here"),
        (["--any-thing", "swordfish"], {}, "no swordfish here"),
        (["--any-thing", "my fish"], {}, "Namespace(any_thing='my fish')"),
        ([], {"NCCL_ANYTHING": "swordfish"}, "no swordfish here"),
        ([], {"ANYTHING": "swordfish"}, "{'ANYTHING': 'swordfish'}"),
        (["--anything", "fish"], {}, "['--anything', 'fish']"),
        (["--otp", "73918"], {}, "--otp 73918"),
        ([], {"NCCL_ANYTHING": "fish"}, "NCCL INFO NCCL_ANYTHING set by environment to fish"),
        (["--anything", f"/ab/{V}/c+d"], {}, f"no /ab/{V}/c+d here"),
        (["--otlp-traces-endpoint", f"https://hub/{V * 2}"], {}, f"no {V * 2} here"),
        (["--config", f"{{'a': '{V * 2}'}}"], {}, f"no {V * 2} here"),
        (["--config", json.dumps({"users": {V * 2: 1}})], {}, f"no {V * 2} here"),
        (["swordfish"], {}, "['./serve.py', 'swordfish']"),
        (["--config", json.dumps({"a": {"b": V}})], {}, f"no {V} here"),
        (["--model", "https://ann:swordfish@hub/m"], {}, "no swordfish here"),
        (["sh", "-c", "PGPASSWORD=swordfish psql"], {}, "no swordfish here"),
        ([], {"ANYTHING": V}, f"no \x1b[1m{V[:3]}\x1b[0m{V[3:]} here"),
        ([], {"DATABASE_URL": "postgres://ann:sword%20fish@db"}, "no sword fish here"),
        ([], {"A_TOKEN": 'sword"fish/'}, 'no sword\\"fish/ or sword%22fish%2F here'),
    ],
)
def test_the_runs_own_secrets_are_masked_wherever_they_stand(command, environment, line):
    masked = mask_text(line, find_secrets(["./serve.py", *command], environment))
    assert "***" in masked and not any(part in masked for part in ("fish", "CR3T", "7391"))


LOG = """\
(APIServer pid=7) INFO 01-01 10:00:00.123456 [loggers.py:1] non-default args: {'model': 'a/b'}
Capturing CUDA graphs (decode, FULL): 100%| 35/35
Graph capturing finished in 5 secs, took 0.5 GiB on node-7f9c8d6b5a4e
server_args=ServerArgs(cuda_graph_config={'decode': {'backend': 'full'}}, api_key=None, port=1)
ssl_keyfile_password=None, host='localhost'
Decode batch, #running-req: 1, #token: 44, token usage: 0.02, cuda graph: True
Capture target verify CUDA graph begin.
INFO:     Application startup complete.
"""


@pytest.mark.parametrize(
    "key",
    [
        *("token", "graph", "INFO", "EMPTY", "decode", "Capturing", "startup", "complete"),
        *("usage", "finished", "True", "44", "123456", "loggers", "verify"),
        *("password", "secret", "localhost"),
    ],
)
def test_a_key_that_is_a_word_is_masked_only_where_it_stands_as_the_key(key):
    environment = {"HOSTNAME": "node-7f9c8d6b5a4e", "PWD": "/", "VLLM_API_KEY": key}
    secrets = find_secrets(["vllm", "serve", "a/b", "--api-key", key], environment)
    assert mask_text(LOG, secrets) == LOG
    places = ("Bearer %s", "'api_key': ['%s']", "--api-key a %s -tp 8", "the key is %s", "A_KEY=%s")
    for place in places:
        assert mask_text(place % key, secrets) == (place % "***").replace(" a ", " *** ")


@pytest.mark.parametrize("key", ["password", "secret", "bearer", "authorization"])
def test_a_key_that_names_credentials_does_not_uncover_another(key):
    line = f"password: {V}, secret: {V}, bearer {V}, authorization: {V}"
    assert mask_text(line, find_secrets([], {"VLLM_API_KEY": key})) == line.replace(V, "***")


@pytest.mark.parametrize(
    "environment",
    [{"VLLM_API_KEY": "kangaroo"}, {"AUTH_SERVICE_HOST": "10.0.0.1"}, {"KEY_NAME": "org/model"}],
)
def test_names_and_places_are_not_taken_for_the_key(environment):
    line = "kangaroo=1, use_kangaroo=2, kangaroo_mode=3, host='10.0.0.1', model='org/model'"
    assert mask_text(line, find_secrets([], environment)) == line


def test_a_failure_in_a_raw_log_quotes_none_of_its_secrets():
    head = "(EngineCore_DP0 pid=2) %s 01-01 10:00:00 [core.py:9] "
    info, error = head % "INFO", head % "ERROR"
    lines = [
        f"{info}non-default args: {{'model': 'a/b', 'api_key': ['{V}']}}",
        f"{info}Initializing a V1 LLM engine (v0.15.0) with config: model='a/b', extra='fish'",
        "host:2:2 [0] NCCL INFO NCCL_ANYTHING set by environment to fish",
        "host:2:2 [0] NCCL INFO NCCL_ALGO set by environment to Ring",
        "helper: error: unrecognized arguments: --anything fish -tp 8",
        f"{error}EngineCore failed to start.",
        f"{error}Traceback (most recent call last):",
        f"{error}RuntimeError: the hub refused {V}\n",
    ]
    log = ServerLog()
    log.feed("\n".join(lines).encode())
    failure = log.state().failure
    quoted = "\n".join(failure.lines)
    assert failure.message == "RuntimeError: the hub refused ***"
    assert V not in quoted and "fish" not in quoted
    assert all(kept in quoted for kept in ("(v0.15.0)", "to Ring", "--anything *** -tp 8"))
