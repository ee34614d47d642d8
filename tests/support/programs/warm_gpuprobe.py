"""Runs gpuprobe in a fork of a process that has already imported it, which saves half a second.

usage: warm_gpuprobe.py SOCKET                  serves until the other end of SOCKET is closed
       warm_gpuprobe.py SOCKET ARGUMENT...      has the server run `gpuprobe ARGUMENT...`

The fork gets the client's streams, variables, folder and umask, and the client exits as it did.
"""

# `socket` and `signal` would double the time that the client takes to start.
import _socket
import marshal
import os
import sys

# These act as they are imported, or belong in another interpreter.
NOT_IMPORTED = ("__main__", "engines", "workload", "worker")


def ask(server, arguments):
    ours, theirs = _socket.socketpair()
    os.umask(umask := os.umask(0))
    files = b"".join(file.to_bytes(4, sys.byteorder) for file in (theirs.fileno(), 0, 1, 2))
    server.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, files)])
    theirs.close()
    ours.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd(), umask)))
    exit_code = int(ours.recv(16))
    if exit_code < 0:
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def import_gpuprobe():
    from importlib import import_module
    from pathlib import Path

    # Its threads would not survive a fork.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    package = Path(import_module("gpuprobe").__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        if not set(parts) & set(NOT_IMPORTED):
            import_module(".".join(parts).removesuffix(".__init__"))
    # The parser imports more when it is first used.
    sys.modules["gpuprobe.cli"].app(["--version"], standalone_mode=False)
    sys.stdout.flush()


def serve(server):
    """Returns in each fork that is to run a command."""
    import gc
    import socket
    from contextlib import suppress

    gc.freeze()
    while files := socket.recv_fds(server, 1, 4)[1]:
        if not os.fork():
            server.close()
            return supervise(socket.socket(fileno=files[0]), files[1:])
        for file in files:
            os.close(file)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    sys.exit()


def supervise(client, streams):
    import signal
    import threading

    with client.makefile("rb") as request:
        arguments, variables, folder, umask = marshal.load(request)
    if not (command := os.fork()):
        client.close()
        return become(arguments, variables, folder, umask, streams)

    def end_with_the_client():
        client.recv(1)
        if running:
            os.kill(command, signal.SIGKILL)

    for file in streams:
        os.close(file)
    running = True
    threading.Thread(target=end_with_the_client, daemon=True).start()
    try:
        _, status = os.waitpid(command, 0)
        running = False
        client.sendall(b"%d" % os.waitstatus_to_exitcode(status))
    finally:
        os._exit(0)


def become(arguments, variables, folder, umask, streams):
    import time

    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        old, buffering = getattr(sys, name), 1 if name == "stderr" else -1
        new = os.fdopen(number, old.mode, buffering, old.encoding, old.errors, closefd=False)
        setattr(sys, name, new)
    os.environ.clear()
    os.environ.update(variables)
    time.tzset()
    os.chdir(folder)
    os.umask(umask)
    sys.argv = ["gpuprobe", *arguments]


def run_command():
    """Leaves without taking the modules apart, which would cost more than most commands do."""
    try:
        sys.modules["gpuprobe.cli"].main()
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ending.code)


if __name__ == "__main__":
    connection = _socket.socket(fileno=int(sys.argv[1]))
    if sys.argv[2:]:
        ask(connection, sys.argv[2:])
    import_gpuprobe()
    serve(connection)
    run_command()
