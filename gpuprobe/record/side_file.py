"""A file beside the recordings that never fills the disk. Standard library alone, for the relay."""

import contextlib
import os
import threading

# As in csrc/disk_space.cpp.
_MOST_BYTES_LEFT_FREE = 256 << 20
_SHARE_OF_DISK_LEFT_FREE = 20


class SideFile:
    """When there is no more room it ends with `last_words`, and takes nothing more."""

    def __init__(self, descriptor: int, max_bytes: int, last_words: bytes) -> None:
        self._descriptor, self._last_words = descriptor, last_words
        self._room = max_bytes - len(last_words)
        self._lock = threading.Lock()
        self.is_full = False

    def append(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):  # No failure here may reach the server.
            if self.is_full:
                return
            room = min(self._room, self._room_on_disk())
            if len(data) > room:
                whole_lines = data.rfind(b"\n", 0, max(room, 0)) + 1
                self.is_full, data = True, data[:whole_lines] + self._last_words
            self._room -= len(data)
            while data:
                data = data[os.write(self._descriptor, data) :]

    def _room_on_disk(self) -> int:
        disk = os.fstatvfs(self._descriptor)
        share = disk.f_blocks * disk.f_frsize // _SHARE_OF_DISK_LEFT_FREE
        free = disk.f_bavail * disk.f_frsize - min(share, _MOST_BYTES_LEFT_FREE)
        return free if disk.f_blocks else self._room
