"""An OpenAI-compatible server with continuous batching, which can be told to misbehave.

As a program it marks its steps and runs them on the stand-in GPU. Arguments: its `Behaviour` as
JSON, then `--port N`. Tests that need no recording run `serving` in their own process.
"""

import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from gpuprobe import step

STEP_SECONDS = 0.002
RIGHT_ANSWERS = {
    "7, 8,": " 9, 10, 11",
    "May,": " June, July",
    "France is": " Paris.",
    "is called": " Marigold.",
    "France?": "It is Paris.",
}


@dataclass
class Behaviour:
    paths: dict = field(default_factory=lambda: {"decode": "full", "mixed": "piecewise"})
    mixes: bool = True  # prefill with decode
    max_requests: int = 64
    context: int = 4096
    key: str | None = None
    answers: dict = field(default_factory=lambda: RIGHT_ANSWERS)  # by the end of the prompt
    choice: dict = field(default_factory=dict)  # over the fields of each answer
    refusals: dict = field(default_factory=dict)  # a 400's message, by a pattern of the request
    redirect: str | None = None
    fault: str | None = None  # in the middle of each stream, from this one on:
    from_stream: int = 0
    usage: bool = True
    stray: str | None = None  # a file for the pids of itself and of a daemon that it leaves


@dataclass
class Request:
    tokens_left: int
    tokens: queue.Queue = field(default_factory=queue.Queue)


class Engine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, behaviour, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.behaviour, self.arrivals = behaviour, queue.Queue()
        self.received, self.streams = [], 0

    def schedule(self, launch=lambda path: None):
        running = []
        while True:
            new = [] if running else [self.arrivals.get()]
            while len(running + new) < self.behaviour.max_requests and not self.arrivals.empty():
                new.append(self.arrivals.get())
            if None in new:
                return
            batch = running + new if self.behaviour.mixes else new or running
            kind = "decode" if not new else "prefill" if len(batch) == len(new) else "mixed"
            with step(kind, requests=len(batch), tokens=len(batch) + 10 * len(new)):
                launch(self.behaviour.paths.get(kind, "eager"))
            time.sleep(STEP_SECONDS)
            for request in batch:
                request.tokens_left -= 1
                request.tokens.put(None)
            running = [request for request in running + new if request.tokens_left]

    def handle_error(self, *_):
        """Clients hang up."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def reply(self, status, document, **headers):
        data = json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"content-length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.serve("{}")

    def do_POST(self):
        self.serve(self.rfile.read(int(self.headers["content-length"])).decode())

    def serve(self, text):
        does, body, given = self.server.behaviour, json.loads(text), self.headers["authorization"]
        self.server.received.append(body)
        prompt = body.get("prompt")
        refusal = next((why for sign, why in does.refusals.items() if re.search(sign, text)), None)
        if does.redirect:
            self.reply(307, {}, location=does.redirect + self.path)
        elif does.key and given != f"Bearer {does.key}":
            self.reply(401, {"error": f"{given} is wrong"})
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": "mock", "max_model_len": does.context}]})
        elif refusal:
            self.reply(400, {"error": {"message": refusal}})
        elif isinstance(prompt, list) and len(prompt) + body["max_tokens"] > does.context:
            self.reply(400, {"error": {"message": "beyond the context"}})
        elif body.get("stream"):
            self.stream(body)
        else:
            self.answer(body)

    def answer(self, body):
        does = self.server.behaviour
        asked = body["messages"][-1]["content"] if "messages" in body else str(body["prompt"])
        text = next((a for end, a in does.answers.items() if asked.endswith(end)), " So it is.")
        tokens = re.findall(r"\s*\S+", text)
        tops = [{token: -0.1, "other": -3.0} for token in tokens]
        choice = {"text": text, "logprobs": {"tokens": tokens, "top_logprobs": tops}}
        if "messages" in body:
            listed = [[{"token": t, "logprob": p} for t, p in top.items()] for top in tops]
            content = [top[0] | {"top_logprobs": top} for top in listed]
            choice = {"message": {"content": text}, "logprobs": {"content": content}}
        if "logprobs" not in body:
            del choice["logprobs"]
        choice |= {"finish_reason": "length"} | does.choice
        self.reply(200, {"choices": [choice], "usage": {"completion_tokens": body["max_tokens"]}})

    def send(self, data):
        data = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def stream(self, body):
        does, request = self.server.behaviour, Request(count := body["max_tokens"])
        fault = self.server.streams >= does.from_stream and does.fault
        self.server.streams += 1
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.server.arrivals.put(request)
        for number in range(count):
            request.tokens.get()
            if fault and number == 2:
                return self.commit(fault)
            self.send(json.dumps({"choices": [{"text": "a\u2028"}]}, ensure_ascii=False))
        if does.usage:
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": count}
            self.send({"choices": [], "usage": usage})
        self.send("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def commit(self, fault):
        self.close_connection = True
        if fault == "die":
            os._exit(7)
        if fault == "hang":
            self.rfile.read()
        if fault == "error":
            self.send({"error": {"message": f"\x1b[2Jno room for {self.headers['authorization']}"}})
        if fault == "abort":
            self.send({"choices": [{"text": "", "finish_reason": "abort"}]})
        if fault == "garble":
            self.send('{"choices": [')
        if fault != "cut":
            self.wfile.write(b"0\r\n\r\n")


@contextlib.contextmanager
def serving(**behaviour):
    with Engine(Behaviour(**behaviour)) as engine:
        threading.Thread(target=engine.schedule, daemon=True).start()
        threading.Thread(target=engine.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield engine
        finally:
            engine.arrivals.put(None)
            engine.shutdown()


def main(behaviour, _, port):
    from gpuprobe.engines.native import recorder
    from tests.standin.gpu import Gpu

    does, gpu = Behaviour(**json.loads(behaviour)), Gpu(start=time.time_ns())
    recorder().facts(engine={"max_requests": does.max_requests})
    whole, piece = gpu.graph_of(12), gpu.graph_of(3)

    def launch(path):
        for graph in {"full": [whole], "piecewise": [piece] * 4, "eager": []}[path]:
            gpu.replay(graph)
        for _ in range(12 if path == "eager" else 1):
            gpu.kernel()

    if does.stray:
        daemon = "trap '' TERM; sleep 600 >/dev/null 2>&1 & echo $!"
        stray = subprocess.check_output(["sh", "-c", daemon], start_new_session=True, env={})
        Path(does.stray).write_text(f"{os.getpid()} {stray.decode()}")
    if does.fault == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        does.fault = "hang"
    engine = Engine(does, int(port))
    threading.Thread(target=engine.serve_forever, daemon=True).start()
    engine.schedule(launch)


if __name__ == "__main__":
    main(*sys.argv[1:])
