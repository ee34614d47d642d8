"""The signals that are meant for the command. Standard library alone, for the relay."""

import signal

STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
FORWARDED = STOPPING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}


def ignore_the_commands_signals() -> None:
    """For our helpers: a service manager signals every process of the unit."""
    for number in FORWARDED:
        signal.signal(number, signal.SIG_IGN)
