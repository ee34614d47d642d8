"""Keeps a pipe's reading end open for as long as any of several processes lives.

The descriptor waits in a socket that they all hold. Unlike a copy in each, one process can then
close it for all, which is how the command learns of a broken pipe. Standard library alone.
"""

import os
import socket
import sys

_INT_BYTES = 4


def deposit(descriptor: int) -> int:
    """Takes the descriptor over, and returns the vault."""
    entrance, vault = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with entrance:
        socket.send_fds(entrance, [b"."], [descriptor])
    os.close(descriptor)
    return vault.detach()


def borrow(vault: int) -> int | None:
    """A copy of the descriptor, unless the vault has been emptied."""
    return _receive(vault, socket.MSG_PEEK)


def empty(vault: int) -> None:
    if (descriptor := _receive(vault, 0)) is not None:
        os.close(descriptor)


def is_empty(vault: int) -> bool:
    if (descriptor := borrow(vault)) is not None:
        os.close(descriptor)
    return descriptor is None


def _receive(vault: int, flags: int) -> int | None:
    flags |= socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    with socket.socket(fileno=os.dup(vault)) as holder:
        try:
            rights = holder.recvmsg(1, socket.CMSG_LEN(_INT_BYTES), flags)[1]
        except BlockingIOError:
            return None
    return int.from_bytes(rights[0][2], sys.byteorder)
