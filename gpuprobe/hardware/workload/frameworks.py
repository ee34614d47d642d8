"""torch and CuPy behind one interface: streams, memory, one small kernel, and graph capture."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

BUFFER_BYTES = 1 << 20
# The torch profiler drops kernels that seem to lie outside its span, and its two clocks differ.
_PROFILER_MARGIN_SECONDS = 0.05

Work = Callable[[], None]


class Framework(Protocol):
    version: str
    cuda_major: int
    # Handles and device addresses, for the driver.
    main_stream: int
    side_stream: int
    counter_address: int
    buffer_address: int

    def add(self) -> None:
        """One kernel of the framework's own, which counts its runs."""

    def copy(self) -> None:
        """One copy within the GPU."""

    def fork(self) -> None:
        """The side stream waits for the main one, and so joins its capture."""

    def join(self) -> None: ...

    def capture(self, work: Work) -> Work:
        """Returns the replay. The graph is destroyed when that is dropped."""

    def synchronize(self) -> None: ...

    def counts(self) -> tuple[int, int]:
        """The runs of `add`, and the number at `counter_address`."""


class Torch:
    """Its kernels, copies and replays all go through the CUDA runtime."""

    def __init__(self) -> None:
        import torch

        if not torch.version.cuda:
            raise RuntimeError(f"torch {torch.__version__} was built without CUDA")
        self.version = str(torch.__version__)
        self.cuda_major = int(torch.version.cuda.split(".")[0])
        self._cuda = torch.cuda
        self._main, self._side = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.set_stream(self._main)
        self._adds, self._counter = (
            torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2)
        )
        self._source, self._target = (
            torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2)
        )
        self.main_stream, self.side_stream = self._main.cuda_stream, self._side.cuda_stream
        self.counter_address = self._counter.data_ptr()
        self.buffer_address = self._target.data_ptr()

    def add(self) -> None:
        self._adds.add_(1)

    def copy(self) -> None:
        self._target.copy_(self._source)

    def fork(self) -> None:
        self._side.wait_stream(self._main)

    def join(self) -> None:
        self._main.wait_stream(self._side)

    def capture(self, work: Work) -> Work:
        graph = self._cuda.CUDAGraph()
        with self._cuda.graph(graph, stream=self._main):
            work()
        return graph.replay

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def counts(self) -> tuple[int, int]:
        return int(self._adds.item()), int(self._counter.item())


class CuPy:
    """Its kernels go straight to the driver; copies and replays, through a static runtime."""

    def __init__(self) -> None:
        import cupy

        self.version = str(cupy.__version__)
        self.cuda_major = cupy.cuda.runtime.runtimeGetVersion() // 1000
        self._runtime = cupy.cuda.runtime
        self._main, self._side = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        self._forked, self._joined = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        self._main.use()
        self._adds, self._counter = (cupy.zeros(1, dtype=cupy.int32) for _ in range(2))
        self._source, self._target = (cupy.zeros(BUFFER_BYTES, dtype=cupy.uint8) for _ in range(2))
        self.main_stream, self.side_stream = self._main.ptr, self._side.ptr
        self.counter_address = self._counter.data.ptr
        self.buffer_address = self._target.data.ptr
        cupy.cuda.nvrtc.getVersion()  # Loads the NVRTC that CuPy has chosen.

    def add(self) -> None:
        self._adds += 1

    def copy(self) -> None:
        self._target.data.copy_from_device_async(self._source.data, BUFFER_BYTES, self._main)

    def fork(self) -> None:
        self._side.wait_event(self._main.record(self._forked))

    def join(self) -> None:
        self._main.wait_event(self._side.record(self._joined))

    def capture(self, work: Work) -> Work:
        self._main.begin_capture()
        work()
        return self._main.end_capture().launch

    def synchronize(self) -> None:
        self._runtime.deviceSynchronize()

    def counts(self) -> tuple[int, int]:
        return int(self._adds.get()[0]), int(self._counter.get()[0])


FRAMEWORKS: dict[str, Callable[[], Framework]] = {"torch": Torch, "cupy": CuPy}


@contextmanager
def torch_profiler(trace_file: str) -> Iterator[Callable[[str], Any]]:
    """Gives the context manager that names a range."""
    from torch.profiler import ProfilerActivity, profile, record_function

    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        time.sleep(_PROFILER_MARGIN_SECONDS)
        yield record_function
        time.sleep(_PROFILER_MARGIN_SECONDS)
    profiler.export_chrome_trace(trace_file)
