"""`gpuprobe diff` as a user runs it: real traces, settings and each output."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from markdown_it import MarkdownIt

from gpuprobe.analysis.setup import Setup
from gpuprobe.analysis.setup_differences import list_differences
from gpuprobe.model.engine import Engine
from gpuprobe.render.comparison_markdown import render_markdown
from gpuprobe.render.comparison_tables import path_table
from gpuprobe.render.html.comparison import render_comparison_html
from gpuprobe.render.text.comparison import render_comparison
from gpuprobe.upgrade.diff.sides import side_of_result
from gpuprobe.upgrade.results.read import read_result
from tests.support.accept_runs import accept, mock_command
from tests.support.browser import chromium
from tests.support.common import column, only_in_a_full_run, real_trace, run
from tests.support.comparisons import (
    acceptance,
    accepted,
    diff,
    latency,
    noisy_ranks,
    row_of,
    side,
    workload,
)
from tests.support.served_steps import Served, vllm

HOSTILE = "</td><img src=x onerror=alert(1)> | [a](//b) `c`` @all www.d.e \x1b[2J **f** _g_\n# h"


def test_the_real_eager_trace_lost_replay_to_launches():
    graph, eager = (real_trace(f"kineto/torch-{name}.json") for name in ("graph", "eager"))
    result = run("diff", graph, eager, "--format", "json")
    (row,) = json.loads(result.stdout)["rows"]
    assert result.returncode == 1
    assert [row["path"]["fallback"][key] for key in ("old_path", "new_path")] == ["full", "eager"]
    attribution = row["step_time"]["attribution"]
    assert attribution["cause"] == "launches"
    added = attribution["whole"]["ns"]["change"]
    assert attribution["parts"]["launches"]["change"] == pytest.approx(added, rel=0.01)
    text = run("diff", graph, eager).stdout
    assert "Replay was lost" in text and "vLLM" not in text
    assert run("diff", eager, graph).returncode == 0


def test_a_run_against_itself_or_its_copy_passes(tmp_path):
    eager = real_trace("kineto/torch-eager.json")
    for other in (eager, shutil.copy(eager, tmp_path)):
        result = run("diff", eager, other)
        assert (result.returncode, "the same run" in result.stdout) == (0, True)


@pytest.mark.slow
def test_what_accept_wrote_is_compared_row_by_row(standin, tmp_path):
    def measured(mixed):
        server = mock_command(paths={"decode": "full", "mixed": mixed})
        options = ["--repeats", "1", "--output-tokens", "12", "--", *server]
        return accept(tmp_path / mixed, *options, env={"STANDIN": str(standin)})

    with ThreadPoolExecutor() as pool:
        list(pool.map(measured, ("full", "piecewise")))
    old, new = tmp_path / "full/accept.json", tmp_path / "piecewise"
    # The stand-in GPU's times are exact, but the client's are this machine's.
    sides, limit = [side_of_result("", read_result(path)) for path in (old, new)], 10_000
    comparison = diff(*sides, limit=limit)
    assert comparison.message == "the path got worse in the mixed row alone."
    assert [row.verdict for row in comparison.rows] == ["passed", "passed", "failed"]
    assert [one.outcome for one in comparison.agreement] == ["same"] * 5
    assert row_of(comparison, "single").step_time.attribution.compute.groups == []

    comparison = diff(*sides, "mixed=piecewise", limit=limit)
    allowed = row_of(comparison, "mixed").allowed
    assert (comparison.verdict, allowed.scope.share) == ("passed", 1)
    assert allowed.step_cost_ns.low > 0

    result = run("diff", old, new, f"--max-regression={limit}%", "--kind=decode", "--format=json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert column(json.loads(result.stdout)["rows"], "name") == ["single", "batch"]


def test_a_trace_beside_a_result_can_be_narrowed(results):
    result = run("diff", results[0], real_trace("kineto/torch-eager.json"), "--rank", "0")
    assert (result.returncode, "Replay was lost" in result.stdout) == (1, True)


def test_logs_give_their_settings_and_no_verdict():
    logs = (real_trace(f"logs/vllm-{name}.log") for name in ("0.27-tp2", "0.25-downgraded"))
    result = run("diff", *logs)
    assert result.returncode == 3
    assert re.search(r"effective_mode +FULL_AND_PIECEWISE +PIECEWISE", result.stdout)
    assert "Several settings changed together" in result.stdout


def test_what_a_trace_hides_is_not_zero():
    names = ("kineto/vllm-full-decode-rtx3090.json.gz", "nsys/mamba-graph-level.sqlite")
    document = json.loads(run("diff", *map(real_trace, names), "--format", "json").stdout)
    parts = document["rows"][0]["step_time"]["attribution"]["parts"]
    assert (parts["compute"], parts["communication"]) == (None, None)
    assert parts["not_visible"]["old"] > 10e6


@pytest.fixture
def results(tmp_path):
    paths = tmp_path / "old.json", tmp_path / "new.json"
    for path, taken in zip(paths, ("full", "piecewise"), strict=True):
        path.write_bytes(msgspec.json.encode(acceptance(workload("mixed", taken))))
    return paths


def test_the_outputs_suffix_picks_the_format_and_the_gate_still_speaks(results, tmp_path):
    starts = {"md": "### gpuprobe diff: FAILED", "html": "<!doctype", "json": "{", "txt": "SYNTH"}
    for suffix, start in starts.items():
        assert run("diff", *results, "-o", tmp_path / f"diff.{suffix}").returncode == 1
        written = (tmp_path / f"diff.{suffix}").read_text()
        assert written.startswith(start) and "synthetic" in written.lower()
    assert run("diff", *results, "--allow", "mixed=piecewise").returncode == 0


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (["--allow", "mixed"], "write ROW=PATH"),
        (["--allow", "mixed=full"], "piecewise, partial, eager"),
        (["--max-regression", "nan"], "such as 5%"),
        (["--max-regression", "0.05"], "may mean 0.05% or 5%"),
        (["--rank", "0"], "leave out --step, --rank"),
        (["--kind", "prefill"], "no workload of prefill steps"),
    ],
)
def test_bad_options_name_the_remedy(results, options, remedy):
    result = run("diff", *results, *options)
    assert (result.returncode, remedy in result.stderr) == (2, True), result.stderr


def test_an_input_is_never_overwritten_and_a_missing_one_is_named(results):
    before = results[0].read_bytes()
    assert run("diff", *results, "-o", results[0]).returncode == 2
    assert results[0].read_bytes() == before
    assert "absent.json: no such file" in run("diff", results[0], "absent.json").stderr


def setup(*flags, version="0.33.0", environment=None, **settings):
    return Setup(
        engine=vllm(version=version),
        command=[f"/envs/{version}/bin/vllm", "serve", "m", *flags],
        versions={"vllm": version, "torch": "2.13.0"},
        settings={"model": "m", "max_num_seqs": 256} | settings,
        environment=environment or {},
    )


def chosen(old, new):
    return [(d.name, d.old, d.new) for d in list_differences(old, new) if d.chosen]


def test_an_upgrade_is_one_change_whatever_follows_from_it():
    old = setup("-tp", "2", "--port", "1")
    new = setup("--port=2", "-tp=2", version="0.35.0", max_num_seqs=1024)
    assert chosen(old, new) == [("vllm", "0.33.0", "0.35.0")]
    assert [d.name for d in list_differences(old, new) if not d.chosen] == ["max_num_seqs"]
    assert not diff(accepted(setup=old), accepted(setup=new)).warnings
    assert chosen(setup(), setup(version="0.35.0", max_num_seqs=1024)) == chosen(old, new)


def test_an_upgrade_is_not_told_to_leave_its_dependencies_behind():
    old, new = setup(), setup(version="0.35.0")
    new.versions["torch"] = "2.14.0"
    (warning,) = diff(accepted(setup=old), accepted(setup=new)).warnings
    assert warning.startswith("Other versions changed along with vllm's (torch)")
    new.versions["driver"], old.versions["driver"] = "590", "580"
    assert "one at a time" in diff(accepted(setup=old), accepted(setup=new)).warnings[0]


def test_a_flag_with_its_value_in_its_name_is_one_setting():
    assert chosen(setup("-O2"), setup("-O3")) == [("-O", "2", "3")]
    on, off = setup("--async-scheduling"), setup("--no-async-scheduling")
    assert chosen(on, off) == [("--async-scheduling", True, "false")]


def test_flags_and_variables_that_moved_together_are_warned_of():
    old = setup("-tp", "2")
    new = setup("-tp", "2", "--enforce_eager", environment={"NCCL_P2P_LEVEL": "SYS"})
    assert chosen(old, new) == [("--enforce-eager", None, True), ("NCCL_P2P_LEVEL", None, "SYS")]
    assert "changed together" in diff(accepted(setup=old), accepted(setup=new)).warnings[0]


def test_enforce_eager_is_what_was_requested():
    engine = Engine("vllm", requested_mode="FULL_AND_PIECEWISE", enforce_eager=True)
    table = path_table(diff(accepted(), accepted(setup=Setup(engine=engine))))
    assert [row[2] for row in table.rows[:2]] == ["FULL_AND_PIECEWISE", "--enforce-eager"]


def test_latency_that_noise_could_have_doubled_is_not_called_unchanged():
    wild = workload("single", repeats=[latency(tpot, 50.0) for tpot in (20.0, 40.0)])
    lines = render_comparison(diff(accepted(), accepted(wild))).splitlines()
    noisy, calm = ([line for line in lines if "TPOT ms  " in line][row] for row in (0, 1))
    assert noisy.endswith("too little data") and calm.endswith("no measurable change")


@pytest.mark.parametrize(
    ("mean", "apart", "change"), [(12.89, 0.59, "+28.9%"), (10.2, 0.045, "+2.0%")]
)
def test_one_change_in_two_metrics_is_never_no_change_in_the_noisier(mean, apart, change):
    repeats = [latency(mean * factor) for factor in (0.999, 1, 1.001)]
    for repeat, itl in zip(repeats, (mean - apart, mean, mean + apart), strict=True):
        repeat.itl_ms.mean = itl
    text = render_comparison(diff(accepted(), accepted(workload("single", repeats=repeats))))
    tpot, itl = (
        next(t for t in text.splitlines() if name in t) for name in ("TPOT ms  ", "ITL ms")
    )
    assert change in tpot and tpot.endswith(")")
    assert change in itl and itl.endswith("too little data")


def launched(launcher, *flags, **facts):
    settings = {
        name: facts.pop(name) for name in ("compilation", "memory_fraction") if name in facts
    }
    return Setup(engine=Engine("vllm", **facts), command=[*launcher, *flags], settings=settings)


@pytest.mark.parametrize("launcher", [("vllm", "serve", "m"), ("./serve.sh",)])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("-tp 2", "-tp 4"),
        ("-tp 2", "--tensor-parallel-size=4"),
        ("--tp 2", "--tp-size 4"),
        ("--tensor_parallel_size 2", "--tensor-parallel 4"),
    ],
)
def test_a_flag_and_its_setting_are_one_change_in_any_spelling(launcher, old, new):
    before = launched(launcher, *old.split(), tensor_parallel=2)
    (found,) = list_differences(before, launched(launcher, *new.split(), tensor_parallel=4))
    assert (found.section, found.old, found.new, found.chosen) == ("flag", "2", "4", True)
    assert list_differences(before, launched(launcher, "-tp", "2", tensor_parallel=2)) == []


def test_what_follows_from_a_change_is_no_second_change():
    graphs = {"enforce_eager": False, "compilation": "VLLM_COMPILE", "memory_fraction": 0.9}
    eager = graphs | {"enforce_eager": True, "compilation": "NONE"}
    old, new = launched(["./s"], **graphs), launched(["./s"], "--enforce-eager", **eager)
    assert chosen(old, new) == [("--enforce-eager", None, True)]
    assert chosen(launched([], **graphs), launched([], **eager)) == [("enforce_eager", False, True)]
    hidden = launched(["./s"], "--enforce-eager", **eager | {"memory_fraction": 0.5})
    assert len(chosen(old, hidden)) == 2


@pytest.mark.parametrize("engine", ["vllm", "sglang", None])
def test_only_vllm_is_told_of_its_flag(engine):
    runs = (side(Served().steps(20, path), engine=Engine(engine)) for path in ("full", "eager"))
    assert any("--enforce-eager" in text for text in diff(*runs).warnings) == (engine == "vllm")


def test_a_wrappers_change_shows_and_what_one_run_does_not_show_is_no_difference():
    assert chosen(setup(), setup(max_num_seqs=8)) == [("max_num_seqs", 256, 8)]
    assert list_differences(setup("-tp", "2"), Setup()) == []


def test_a_setting_is_listed_once_and_the_launcher_is_none():
    new = setup(model="n")
    new.command = ["python", "-m", "vllm.entrypoints.openai.api_server", "--model", "n"]
    assert [(d.name, d.chosen) for d in list_differences(setup(), new)] == [("model", True)]


@pytest.mark.parametrize(
    ("mode", "shown"),
    [("decode=disabled,prefill=disabled", "none"), ("decode=full,prefill=disabled", "unfinished")],
)
def test_graphs_that_are_off_are_no_unfinished_capture(mode, shown):
    engine = Engine("sglang", effective_mode=mode, captured_sizes=[], capture_finished=False)
    result = accepted(setup=Setup(engine=engine))
    assert path_table(diff(result, result)).rows[0][4] == shown


def hostile():
    old, new = setup(), setup(environment={HOSTILE: HOSTILE})
    broken = workload("mixed", status="failed", reason=HOSTILE)
    return diff(accepted(setup=old), accepted(broken, setup=new, caveats=[HOSTILE]))


def test_an_inputs_text_stays_text_in_the_terminal():
    text = render_comparison(hostile(), whole=True)
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 100


def test_an_inputs_text_stays_text_in_markdown():
    blocks = MarkdownIt().enable("table").parse(render_markdown(hostile(), whole=True))
    inline = [token for block in blocks for token in block.children or []]
    assert {token.type for token in inline} <= {
        *("text", "code_inline", "strong_open", "strong_close", "softbreak")
    }
    assert not [t for t in inline if t.type == "text" and re.search(r"@all|www\.", t.content)]
    cells = ["".join(t.content for t in b.children) for b in blocks if b.type == "inline"]
    shown = [cell for cell in cells if cell.startswith("</td><img") and cell.endswith("# h")]
    assert len(shown) == 2, "the variable's name and value each fill one cell"


def test_the_page_is_offline_and_draws_each_interval(tmp_path):
    only_in_a_full_run("pages in a browser")
    slower = diff(side(*noisy_ranks(1)), side(*noisy_ranks(2, allreduce=1.3)))
    with chromium() as browser:
        for name, comparison in (("hostile", hostile()), ("slower", slower)):
            (page := tmp_path / f"{name}.html").write_text(render_comparison_html(comparison))
            browser.driver.get(page.as_uri())
            assert browser.complaints() == [] and browser.texts("img, script") == []
            assert ("<img src=x" in browser.texts("main")[0]) == (name == "hostile")
        assert {
            address for address in browser.requests() if not address.startswith("file:")
        } == set()
        marked = browser.texts("tr:has(.interval.slower) th")
        assert [name.strip() for name in marked] == ["Communication", "transfer", "Whole step"]
