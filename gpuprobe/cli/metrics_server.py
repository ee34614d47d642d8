"""Answers GET /metrics for a run folder, on a socket that `record` hands over.

One thread looks at the server and one answers clients, so no number of clients can cause
more reading than the first allows.
"""

import asyncio
import contextlib
import math
import os
import socket
import sys
import time
from http import HTTPStatus
from pathlib import Path
from threading import Event, Thread
from typing import NamedTuple

from gpuprobe.live.watcher import Watcher
from gpuprobe.record.signals import ignore_the_commands_signals
from gpuprobe.render.prometheus import CONTENT_TYPE, render_prometheus

_NICENESS = 10
# It also looks when nobody asks, since a stall shows only over several looks.
_UNASKED_SECONDS = 5
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.1, 2
_REST_PER_WORK = 4
# How long a scrape waits for a new look: when it can fall back on the last, and when it cannot.
_FRESH_SECONDS, _FIRST_SECONDS = 3, 8
_STALE_SECONDS = 60
_CLIENT_SECONDS = 5
MOST_CLIENTS = 64
_LONGEST_REQUEST = 16384
# Between two clients, so that a flood costs the host little.
_PAUSE_SECONDS = 0.005


class Answer(NamedTuple):
    status: HTTPStatus
    text: str
    content_type: str = "text/plain; charset=utf-8"

    def encode(self, with_body: bool) -> bytes:
        body = self.text.encode(errors="replace")
        head = (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\nAllow: GET, HEAD\r\n"
            f"Content-Type: {self.content_type}\r\nContent-Length: {len(body)}\r\n"
            "Connection: close\r\n\r\n"
        )
        return head.encode() + body * with_body


_NO_LOOK = Answer(HTTPStatus.SERVICE_UNAVAILABLE, "gpuprobe has no recent data for the run.\n")


class Metrics:
    """The latest look. Old figures are never passed off as current."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest = _NO_LOOK, -math.inf  # and when it began
        self._asked = Event()

    def keep_looking(self) -> None:
        watcher = None
        while True:
            self._asked.clear()
            began, worked = time.monotonic(), time.thread_time()
            try:
                watcher = watcher or Watcher.of_path(self._folder)
                answer = Answer(HTTPStatus.OK, render_prometheus(watcher.look()), CONTENT_TYPE)
            except Exception as error:
                why = f"gpuprobe cannot read the run: {type(error).__name__}: {error}\n"
                answer = Answer(HTTPStatus.INTERNAL_SERVER_ERROR, why)
            self._latest = answer, began
            rest = _REST_PER_WORK * (time.thread_time() - worked)
            time.sleep(min(max(rest, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS))
            self._asked.wait(_UNASKED_SECONDS)

    async def answer(self, method: bytes, target: bytes) -> Answer:
        if target.partition(b"?")[0] != b"/metrics":
            return Answer(HTTPStatus.NOT_FOUND, "The metrics are at /metrics.\n")
        if method not in (b"GET", b"HEAD"):
            return Answer(HTTPStatus.METHOD_NOT_ALLOWED, "Use GET.\n")
        asked = time.monotonic()
        self._asked.set()
        while True:
            (answer, looked), now = self._latest, time.monotonic()
            is_recent = now - looked < _STALE_SECONDS
            if looked >= asked or now - asked > (_FRESH_SECONDS if is_recent else _FIRST_SECONDS):
                return answer if is_recent else _NO_LOOK
            await asyncio.sleep(0.02)


async def _request(client: socket.socket) -> list[bytes]:
    """Its method and target."""
    loop, request = asyncio.get_running_loop(), b""
    while b"\r\n\r\n" not in request and b"\n\n" not in request:
        more = await loop.sock_recv(client, _LONGEST_REQUEST)
        if not more or len(request := request + more) > _LONGEST_REQUEST:
            raise ConnectionAbortedError
    return [*request.split(maxsplit=2), b"", b""][:2]


async def _attend(client: socket.socket, metrics: Metrics) -> None:
    with client, contextlib.suppress(OSError, asyncio.TimeoutError):
        method, target = await asyncio.wait_for(_request(client), _CLIENT_SECONDS)
        answer = (await metrics.answer(method, target)).encode(with_body=method != b"HEAD")
        sending = asyncio.get_running_loop().sock_sendall(client, answer)
        await asyncio.wait_for(sending, _CLIENT_SECONDS)


async def _serve(listener: socket.socket, metrics: Metrics) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    clients: list[asyncio.Task[None]] = []
    while True:
        with contextlib.suppress(OSError):
            client, _ = await loop.sock_accept(listener)
            clients = [task for task in clients if not task.done()]
            # The oldest makes way, so that silent clients cannot shut a scraper out.
            if len(clients) >= MOST_CLIENTS:
                clients.pop(0).cancel()
            clients.append(loop.create_task(_attend(client, metrics)))
        await asyncio.sleep(_PAUSE_SECONDS)


def _end_with_record() -> None:
    os.read(0, 1)
    os._exit(0)


def _yield_to_the_server() -> None:
    os.nice(_NICENESS)
    # A session of its own may be scheduled as a group, whatever the priority of its processes.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def _main(folder: str, descriptor: str) -> None:
    ignore_the_commands_signals()
    _yield_to_the_server()
    metrics = Metrics(Path(folder))
    for job in _end_with_record, metrics.keep_looking:
        Thread(target=job, daemon=True).start()
    asyncio.run(_serve(socket.socket(fileno=int(descriptor)), metrics))


if __name__ == "__main__":
    _main(*sys.argv[1:])
