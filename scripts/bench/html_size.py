"""Measures the HTML report of long synthetic runs: its size, and the time to build, load and zoom.

usage, from the repository root: python -m scripts.bench.html_size [STEPS]
It needs the test extra and Chromium, and about 7 GB of memory for a million steps.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from gpuprobe.analysis.charts import build_charts
from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.trace import Trace
from gpuprobe.render.html import render_html
from tests.support.browser import Browser, chromium
from tests.support.long_runs import LongRun, trace_of, with_needles

LOADS = 3
# From the call until the frame after the redrawn chart, zooming in by halves.
ZOOM = """
const [name, done] = arguments;
const chart = document.getElementById(`chart-${name}`);
const frame = () => new Promise((next) => requestAnimationFrame(() => setTimeout(next)));
(async () => {
  const times = [];
  for (let round = 0; round < 7; round++) {
    const [low, high] = chart.layout.xaxis.range, began = performance.now();
    await Plotly.relayout(chart, {"xaxis.range": [low, (low + high) / 2]});
    await frame();
    times.push(performance.now() - began);
  }
  done(times);
})();
"""


def cases(steps: int) -> dict[str, Callable[[], Trace]]:
    needles = (steps * 2 // 3, steps // 8)
    return {
        "1 rank, 0.4% timed": lambda: with_needles(steps, 1, *needles),
        "8 ranks, 0.4% timed": lambda: with_needles(steps, 8, *needles),
        "8 ranks, all timed": lambda: with_needles(steps, 8, *needles, timed_share=1),
        "8 ranks, all timed, erratic": lambda: trace_of(
            [LongRun.erratic(steps, rank).process(rank, names=5000) for rank in range(8)]
        ),
    }


def build(trace: Trace, path: Path) -> float:
    """The seconds that the page adds to a report."""
    analysis = analyse(trace)
    report = build_report(analysis)
    began = time.perf_counter()
    path.write_bytes(render_html(report, build_charts(analysis, report)).encode())
    return time.perf_counter() - began


def load(browser: Browser, path: Path) -> float:
    """The seconds from the start of navigation until every chart is drawn."""
    browser.open(path)
    return browser.run("return performance.now()") / 1000


def main() -> None:
    print("| Run | Size, MB | Build, s | Load, s | Zoom of steps, ms | Zoom of the stack, ms |")
    print("|---|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = Path(folder) / "report.html"
        for name, make in cases(int(sys.argv[1]) if sys.argv[1:] else 10**6).items():
            built = build(make(), path)
            loaded = median(load(browser, path) for _ in range(LOADS))
            zooms = [browser.driver.execute_async_script(ZOOM, c) for c in ("timeline", "stack")]
            if complaints := browser.complaints():
                sys.exit(f"{name}: {complaints}")
            cells = [f"{figure:.1f}" for figure in (path.stat().st_size / 1e6, built, loaded)]
            cells += (f"{median(times):.0f}" for times in zooms)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
