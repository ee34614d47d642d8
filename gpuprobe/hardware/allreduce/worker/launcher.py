"""Imports torch once, then forks fresh ranks for each job and ends them at its time limit.

It never touches CUDA or NCCL itself, so each rank starts both anew and reads its own variables.
Jobs and replies are lines of JSON.
"""

import json
import os
import signal
import socket
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

Json = dict[str, Any]
# How long a killed rank may take to give its GPU back.
DYING_SECONDS = 15


def serve(descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)
    peers = None
    for line in channel.makefile("rb"):
        job = json.loads(line)
        try:
            if job["task"] == "start":
                reply = _import_torch()
                if job["torchrun"] and reply["torch"]:
                    peers = _Peers(job)
                    reply["agreed"] = all(plan == job["plan"] for plan in peers.share(job["plan"]))
            else:
                endings = _run_ranks(job, channel)
                reply = {"endings": peers.share(endings[0]) if peers else endings}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": _describe(error)}
        channel.sendall(json.dumps(reply).encode() + b"\n")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _import_torch() -> Json:
    try:
        import torch
        import torch.distributed
    except Exception as error:
        return {"torch": None, "why_not": _describe(error)}
    if not torch.distributed.is_available():
        return {"torch": None, "why_not": "it was built without torch.distributed"}
    return {"torch": str(torch.__version__)}


def _open_store(job: Json, seconds: float, hosts_it: bool = False) -> Any:
    import torch.distributed as dist

    if not job["torchrun"]:
        store = dist.FileStore(str(Path(job["folder"], "store")), job["world_size"])
        # Its own 300 s would make a crash of a hang, under a longer --timeout.
        store.set_timeout(timedelta(seconds=seconds))
        return store
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=hosts_it,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
    )
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"gpuprobe/{attempt}/{job['name']}", store)


class _Peers:
    """Under torchrun every launcher learns how all ranks ended, so all go on alike and together."""

    def __init__(self, job: Json) -> None:
        (self.rank, _), self.size, self.turn = job["ranks"][0], job["world_size"], 0
        agent_hosts_it = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        seconds = job["seconds"] + 2 * DYING_SECONDS
        self.store = _open_store(job, seconds, self.rank == 0 and not agent_hosts_it)

    def share(self, own: Any) -> list[Any]:
        self.turn += 1
        self.store.set(f"{self.turn}/{self.rank}", json.dumps(own))
        every = [json.loads(self.store.get(f"{self.turn}/{rank}")) for rank in range(self.size)]
        # The store may end with rank 0, which therefore leaves last.
        self.store.set(f"{self.turn}/read/{self.rank}", "")
        if self.rank == 0:
            self.store.wait([f"{self.turn}/read/{rank}" for rank in range(self.size)])
        return every


def _run_ranks(job: Json, channel: socket.socket) -> list[Json]:
    folder = Path(job["folder"])
    deadline = time.monotonic() + job["seconds"]
    running = {}
    for rank, device in job["ranks"]:
        (folder / f"{rank}.stage").write_text("starting")
        if (pid := os.fork()) == 0:
            os.close(channel.fileno())
            _be_rank(job, rank, device)
        running[rank] = pid
    codes: dict[int, int] = {}

    def reap() -> None:
        time.sleep(0.02)
        for rank, pid in list(running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                codes[rank] = os.waitstatus_to_exitcode(status)
                del running[rank]

    # Once one has failed, the others would wait for it to the limit.
    while running and not any(codes.values()) and time.monotonic() < deadline:
        reap()
    killed, killed_at = set(running), time.time()
    for pid in running.values():
        os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + DYING_SECONDS
    while running and time.monotonic() < deadline:
        reap()

    endings = []
    for rank, _ in job["ranks"]:
        stage, answer = folder / f"{rank}.stage", folder / f"{rank}.json"
        ending = {
            "rank": rank,
            "host": socket.gethostname(),
            "exit_code": None if rank in killed else codes[rank],
            "survivor": running.get(rank),
            "stage": stage.read_text(),
            "still_seconds": killed_at - stage.stat().st_mtime,
        }
        endings.append(ending | (json.loads(answer.read_text()) if answer.exists() else {}))
    return endings


def _be_rank(job: Json, rank: int, device: int) -> NoReturn:
    """Leaves by os._exit: destroying a group can hang, and does while a graph holds its calls."""
    folder, code = Path(job["folder"]), 1

    def write(suffix: str, text: str) -> None:
        (draft := folder / f"{rank}.draft").write_text(text)
        draft.replace(folder / f"{rank}.{suffix}")

    try:
        log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for stream in (1, 2):
            os.dup2(log, stream)
        for name, value in job["variables"].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        from gpuprobe.hardware.allreduce.worker import devices, timing

        answer: Json
        try:
            if job["task"] == "probe":
                answer = {"probe": devices.probe(job["backend"], device, job["gpus"])}
            else:
                store = _open_store(job, job["seconds"] + DYING_SECONDS)
                own = timing.Rank(job, rank, device, store, lambda stage: write("stage", stage))
                answer = {"measured": own.measure_all()}
            write("json", json.dumps(answer))
            code = 0
        except timing.WrongSumError as error:
            write("json", json.dumps({"wrong_sums": str(error)}))
    except BaseException as error:
        traceback.print_exc()
        write("json", json.dumps({"error": _describe(error)}))
    finally:
        os._exit(code)
