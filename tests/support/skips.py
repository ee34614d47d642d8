"""Which tests a run leaves out, and the list of them with which it ends."""

from collections import Counter

import pytest

from tests.support.common import RUN, only_in_a_full_run


def pytest_addoption(parser):
    for name, meaning in {
        "--full": "also run what is slow: real servers, nsys, a browser, sanitizers, stress loops",
        "--old-vllm": "as --full, and also serve with vLLM 0.16 and 0.33",
        "--require-all": "fail a test that lacks a component, instead of skipping it",
    }.items():
        parser.addoption(name, action="store_true", help=meaning)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes seconds, and so runs only with --full")
    config.addinivalue_line("markers", "slow_after_first: only its first case runs without --full")
    RUN.is_full = config.getoption("--full") or config.getoption("--old-vllm")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_a_later_slow_case = item.get_closest_marker("slow_after_first") and any(
        item.callspec.indices.values()
    )
    if is_a_later_slow_case or item.get_closest_marker("slow"):
        only_in_a_full_run("stress loops, waits and further slow cases")


def _reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_required = item.config.getoption("--require-all")
    if is_required and report.skipped and _reason(report).startswith("needs "):
        report.outcome, report.longrepr = "failed", _reason(report)
    return report


def pytest_terminal_summary(terminalreporter):
    if reasons := Counter(map(_reason, terminalreporter.stats.get("skipped", []))):
        terminalreporter.section("tests that were skipped, and why")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:5}  {reason}")
