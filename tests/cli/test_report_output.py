"""Where `report` writes, and what it says of what it could not see."""

import resource

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.engine import Phase
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.trace import Trace
from gpuprobe.render.text.report import render_report
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util.masking import mask_command
from tests.support.commands import give_input, text_of
from tests.support.common import run
from tests.support.html_pages import charts_for
from tests.support.served_steps import US, Served, in_lockstep, report_of, vllm, windowed


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.HTM", b"<!"), ("a.json", b"{"), ("a.perfetto-trace", b"\n"), ("a.txt", b"Input: x")],
)
def test_the_suffix_chooses_the_format(monkeypatch, tmp_path, name, start):
    give_input(monkeypatch, *in_lockstep({}, {}))
    monkeypatch.chdir(tmp_path)
    assert text_of("report", "x", "-o", name) == ""
    assert (tmp_path / name).read_bytes().startswith(start)
    assert text_of("report", "x", "-o", "-").startswith("Input: x")


def test_a_failed_write_keeps_the_earlier_report(tmp_path):
    write_nsys(build_schedule(Scenario(ranks=1, steps=2, layers=1)), tmp_path / "t.sqlite")
    (page := tmp_path / "page.html").write_text("earlier")

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    assert run("report", tmp_path / "t.sqlite", "-o", page, preexec_fn=little_room).returncode == 2
    assert page.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_host_time_before_an_edge_step_is_not_known():
    assert report_of(*in_lockstep({}, {}, steps=1)).kinds["decode"].headlines["host"].ns is None


def test_no_path_is_dropped_from_the_table_unmarked():
    served = Served().steps(90).steps(4, "piecewise").steps(3, "eager").steps(2, "partial")
    assert ", ..." in render_report(report_of(served))


def test_a_start_up_that_never_ended_is_said():
    died = Served(group=0, phases=[Phase("load_model", 1, 5), Phase("capture", 9)])
    report = report_of(died, engine=vllm(capture_finished=False, max_requests=99))
    assert "on rank 0 the input ends in the capture phase" in report.caveats[0]
    assert report.findings == []


def test_a_stall_after_a_timing_window_is_drawn():
    served = windowed(inside=10_000)
    for row in (
        served.markers[40:]
        + [call for call in served.calls if call["start"] >= served.markers[40]["start"]]
        + served.operations[10:]
    ):
        row["start"], row["end"] = row["start"] + 80_000 * US, row["end"] + 80_000 * US
    slowest = charts_for(analyse(Trace([served.build()]))).timeline.slowest[0]
    assert (slowest.index, slowest.ns) == (39, 90_000 * US)


def test_sizes_that_only_other_steps_used_are_not_called_unused():
    served = Served().steps(9).steps(9, requests=4)
    analysis = analyse(Trace([served.build()], engine=vllm(captured_sizes=[1, 2, 4])))
    part = choose(analysis, Choice(indexes=Indexes(9, None)))
    assert [size.tokens for size in charts_for(analysis).graphs.sizes] == [1, 2, 4]
    assert [size.tokens for size in charts_for(part).graphs.sizes] == [4]


@pytest.mark.parametrize(
    "arguments",
    [
        "--api-key -Xk3SECRETabc",
        "--api-keys SECRET",
        "https://ghp_SECRETSECRETSECRET@host/model",
        "https://host/model?X-Amz-Signature=SECRET1234&sig=SECRET%2B1234",
    ],
)
def test_the_command_on_the_page_keeps_no_secret(arguments):
    masked = " ".join(mask_command(["serve", *arguments.split(), "-tp", "8"]))
    assert "SECRET" not in masked and masked.endswith(" -tp 8")
