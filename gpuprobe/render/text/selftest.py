from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.hardware.harness.machine import Machine
from gpuprobe.hardware.selftest.checks import Check
from gpuprobe.hardware.selftest.overhead import Cost, Overhead
from gpuprobe.hardware.selftest.result import RESULT_FILE, Result
from gpuprobe.render.text.terminal import NOT_KNOWN, bullets, paragraphs, plain, table, wrap

_TITLES = {"passed": "PASSED", "failed": "FAILED", "unknown": "CANNOT TELL"}
_STATUSES = {"passed": "passed", "failed": "FAILED", "skipped": "skipped"}


def render_selftest(result: Result) -> str:
    machine = result.machine
    head = [SYNTHETIC] if result.synthetic else []
    head += wrap(f"{_TITLES[result.verdict]}: {result.message}")
    if gpu := machine.gpu:
        head += wrap(f"{gpu.name} ({gpu.architecture}), driver for CUDA {gpu.driver_cuda_version}")
    head += bullets(f"{missing.message} {missing.remedy}" for missing in machine.missing)
    frameworks = dict.fromkeys(check.framework for check in result.checks)
    return paragraphs(
        head,
        *(_framework(machine, name, result.checks) for name in frameworks),
        _overhead(result.overhead) if result.checks else [],
        [f"Saved: {plain(result.folder)}/{RESULT_FILE}"],
    )


def _framework(machine: Machine, name: str, all_checks: list[Check]) -> list[str]:
    checks = [check for check in all_checks if check.framework == name]
    if name in machine.unusable:
        return wrap(f"{len(checks)} checks skipped, because {checks[0].detail}.")
    framework = next(found for found in machine.frameworks if found.name == name)
    lines = wrap(f"{name} {framework.version}, CUPTI {framework.cupti_version or NOT_KNOWN}")
    width = max(len(check.id) for check in checks)
    for check in checks:
        label = f"  {_STATUSES[check.status]:<7}  {check.id:<{width}}  "
        text = f"Expected: {check.claim}. Found: " if check.status == "failed" else ""
        lines += wrap(text + check.detail, label, " " * len(label))
    return lines


def _overhead(overhead: Overhead) -> list[str]:
    if not overhead.costs:
        return wrap(f"Overhead was not measured: {overhead.skipped}.")
    by_mode: dict[str, list[Cost]] = {}
    for cost in overhead.costs:
        by_mode.setdefault(cost.timing, []).append(cost)
    first = next(iter(by_mode.values()))
    rows = [
        ["", *(cost.path for cost in first)],
        ["  no recorder", *(f"{cost.baseline_ns / 1000:.1f} " for cost in first)],
        *([f"  --timing {mode}", *map(_added, costs)] for mode, costs in by_mode.items()),
    ]
    return [
        f"Overhead in µs for a step of {first[0].kernels} tiny kernels ({overhead.framework}, "
        f"{overhead.rounds} rounds, with 95% intervals)",
        *table(rows, gap="    "),
        "  ~ marks a figure within the noise. Longer kernels can hide this per-launch overhead.",
    ]


def _added(cost: Cost) -> str:
    mark = " " if cost.above_noise else "~"
    return f"{cost.added_ns / 1000:+.1f} +/- {cost.noise_ns / 1000:.1f}{mark}"
