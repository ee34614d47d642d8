"""Listening sockets, from the kernel's tables."""

import os
import socket

import pytest

from gpuprobe.live.sources.listening import links_of, listeners


@pytest.mark.parametrize(
    ("family", "host"), [(socket.AF_INET, "127.0.0.2"), (socket.AF_INET6, "::1")]
)
def test_a_listener_has_its_host_its_port_and_its_owner(family, host):
    try:
        server = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with server:
        links = links_of([os.getpid()])
        ours = [(one.host, one.port) for one in listeners([os.getpid()]) if one.link in links]
        assert (host, server.getsockname()[1]) in ours
