"""Requests to the one server that was named: no proxy from the environment, and no redirect."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, TypeVar

import httpx
import msgspec

from gpuprobe.engines.known import ENGINES
from gpuprobe.upgrade.results.latency import Timed
from gpuprobe.upgrade.results.replies import message_in
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.masking import find_secrets, mask_secrets, mask_setting, mask_text

KEY_VARIABLE = "GPUPROBE_API_KEY"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_LONGEST_QUOTE = 300
_MOST_BYTES = 64 << 20

T = TypeVar("T")


class RequestError(Exception):
    """`is_final`: more requests would fare no better."""

    def __init__(self, reason: str, status: int | None = None, is_final: bool = False) -> None:
        super().__init__(reason)
        self.status, self.is_final = status, is_final


@dataclass(frozen=True)
class Key:
    variable: str
    value: str = field(repr=False)

    @classmethod
    def find(cls, environment: Mapping[str, str], starts_server: bool) -> "Key | None":
        """A server that we start inherits its own key, so it learns nothing from being sent it."""
        inherited = filter(None, (traits.key_variable for traits in ENGINES.values()))
        for variable in (KEY_VARIABLE, *inherited) if starts_server else (KEY_VARIABLE,):
            if value := environment.get(variable, "").strip():
                if not (value.isascii() and value.isprintable()):
                    raise GpuprobeError(
                        f"{variable} has characters that are not allowed in an HTTP header; set "
                        "it to the server's key alone"
                    )
                return cls(variable, value)
        return None


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: Key | None
    timeout: float  # for a whole request
    socket: str | None = None  # a Unix socket's path

    @cached_property
    def _secrets(self) -> list[str]:
        return find_secrets([], {KEY_VARIABLE: self.key.value}) if self.key else []

    def without_key(self, text: str) -> str:
        return mask_secrets(text, self._secrets)

    def quote(self, text: str) -> str:
        line = " ".join(mask_text(self.without_key(text)[: 10 * _LONGEST_QUOTE]).split())
        return line[:_LONGEST_QUOTE] + ("..." if line[_LONGEST_QUOTE:] else "")


def checked_url(text: str) -> str:
    """Without the /v1 that clients are often given. An error never repeats a password."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        is_sound = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536
    except (httpx.InvalidURL, UnicodeError):
        is_sound = False
    if not is_sound:
        raise GpuprobeError("--url: give the server's address, such as http://127.0.0.1:8000")
    if url.userinfo or url.query or url.fragment:
        raise GpuprobeError(f"--url: give the address alone, and the key in {KEY_VARIABLE}")
    return str(url).rstrip("/").removesuffix("/v1")


class Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    parent: str | None = None  # of a LoRA adapter


class _Models(msgspec.Struct):
    data: list[Model]


class _Cached(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Piece(msgspec.Struct):
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Piece] | None = None
    usage: Usage | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)
UNFINISHED = ("abort", "error")  # of the finish reasons


@cache
def _trusted() -> ssl.SSLContext:
    return ssl.create_default_context()


class Client:
    """One connection, for one request at a time."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        key = {"authorization": f"Bearer {endpoint.key.value}"} if endpoint.key else {}
        self._http = httpx.AsyncClient(
            transport=httpx.AsyncHTTPTransport(
                verify=_trusted(),
                uds=endpoint.socket,
                trust_env=False,
                # Both engines close an idle connection after 5 s, and may do so as we send.
                limits=httpx.Limits(keepalive_expiry=2),
            ),
            headers={"content-type": "application/json", "accept-encoding": "identity", **key},
            timeout=None,
            trust_env=False,
            follow_redirects=False,
        )

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def models(self) -> list[Model]:
        return (await self.ask("/v1/models", None, _Models)).data

    async def ask(self, path: str, body: Mapping[str, Any] | None, shape: type[T]) -> T:
        async def whole() -> bytes:
            async with self._opened(path, body) as response:
                return await _body_of(response)

        reply = await self._in_time(whole(), lambda: "no answer")
        try:
            # The standard decoder, since a broken model's NaN must get through to be seen.
            return msgspec.convert(json.loads(reply), shape)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            said = self.endpoint.quote(message_in(reply))
            raise RequestError(f"the reply to {path} is not the OpenAI API's: {said}") from error

    async def stream(self, body: Mapping[str, Any], on_chunk: Callable[[int], None]) -> Timed:
        """`on_chunk` is told how many chunks with tokens have come."""
        timed = Timed(sent=time.perf_counter())

        def silence() -> str:
            count = len(timed.arrivals)
            return (
                f"the stream stopped at chunk {count} and did not finish" if count else "no token"
            )

        await self._in_time(self._read_stream(body, timed, on_chunk), silence)
        return timed

    async def _read_stream(
        self, body: Mapping[str, Any], timed: Timed, on_chunk: Callable[[int], None]
    ) -> None:
        is_done = False
        async with self._opened(COMPLETIONS, body) as response:
            async for line in _lines_of(response):
                now, data = time.perf_counter(), line[5:].strip()
                if not line.startswith(b"data:") or not data:
                    continue
                if data == b"[DONE]":
                    is_done = True
                    continue
                chunk = self._chunk(data)
                if chunk.choices:
                    timed.arrivals.append(now)
                    on_chunk(len(timed.arrivals))
                if usage := chunk.usage:
                    timed.input_tokens = usage.prompt_tokens
                    timed.output_tokens = usage.completion_tokens
                    timed.cached_tokens = (usage.prompt_tokens_details or _Cached()).cached_tokens
        if not timed.arrivals:
            raise RequestError("the reply held no streamed token")
        if not is_done:
            raise RequestError(f"the stream ended at chunk {len(timed.arrivals)}, before [DONE]")

    def _chunk(self, data: bytes) -> _Chunk:
        try:
            chunk = _CHUNK.decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            said = self.endpoint.quote(data.decode(errors="replace"))
            raise RequestError(f"the stream has a malformed chunk: {said}") from error
        if chunk.error:
            raise RequestError(f"an error in the stream: {self.endpoint.quote(message_in(data))}")
        if chunk.choices and (ending := chunk.choices[0].finish_reason) in UNFINISHED:
            raise RequestError(f"the server cut the stream short, with finish_reason {ending}")
        return chunk

    async def _in_time(self, work: Awaitable[T], silence: Callable[[], str]) -> T:
        try:
            return await asyncio.wait_for(work, self.endpoint.timeout)
        except asyncio.TimeoutError:
            reason = f"{silence()} within {self.endpoint.timeout:g} s (--request-timeout)"
            raise RequestError(reason, is_final=True) from None
        except httpx.ConnectError as error:
            place = self.endpoint.socket or mask_setting("host", self.endpoint.url)
            raise RequestError(f"cannot connect to {place}: {error}", is_final=True) from error
        except (httpx.HTTPError, OSError) as error:
            said = self.endpoint.quote(str(error) or type(error).__name__)
            raise RequestError(f"the connection broke: {said}") from error

    @asynccontextmanager
    async def _opened(
        self, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[httpx.Response]:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        async with self._http.stream(method, self.endpoint.url + path, content=content) as response:
            if response.status_code != 200:
                raise await self._refusal(response)
            yield response

    async def _refusal(self, response: httpx.Response) -> RequestError:
        status, key = response.status_code, self.endpoint.key
        if status in (401, 403):
            what = f"refused the key in {key.variable}" if key else "requires an API key"
            reason = f"HTTP {status}: the server {what}; put its key in {KEY_VARIABLE}"
            return RequestError(reason, status, is_final=True)
        if 300 <= status < 400:
            reason = f"HTTP {status}: redirects are not followed; give the server's own address"
            return RequestError(reason, status, is_final=True)
        said = self.endpoint.quote(message_in(await _body_of(response)))
        return RequestError(f"HTTP {status}: {said or response.reason_phrase}", status)


async def _pieces_of(response: httpx.Response) -> AsyncIterator[bytes]:
    async for piece in response.aiter_bytes():
        if response.num_bytes_downloaded > _MOST_BYTES:
            raise RequestError(f"the reply is larger than {_MOST_BYTES >> 20} MiB")
        yield piece


async def _body_of(response: httpx.Response) -> bytes:
    return b"".join([piece async for piece in _pieces_of(response)])


async def _lines_of(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own would also split at U+2028 and its kin, which a model may well write."""
    rest = b""
    async for piece in _pieces_of(response):
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            yield line
    yield rest
