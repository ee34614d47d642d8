"""A status in Prometheus's text format."""

from gpuprobe.live.status import Status


def render_prometheus(status: Status) -> str:
    raise NotImplementedError
