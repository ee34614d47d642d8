from collections.abc import Iterator

from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.render.text.terminal import NOT_KNOWN, milliseconds, paragraphs, table, wrap
from gpuprobe.render.text.verdict import caveat_lines, verdict_lines
from gpuprobe.upgrade.results.latency import Distribution
from gpuprobe.upgrade.results.result import Acceptance, Answer, Row
from gpuprobe.util.words import counted, number, shares_text, some_of

_TITLES = {"passed": "PASSED", "failed": "FAILED", "unknown": "CANNOT TELL"}
_MOST_ANSWERS = 12
_QUOTED = 60


def render_acceptance(result: Acceptance) -> str:
    head = [SYNTHETIC] if result.synthetic else []
    return paragraphs(
        [
            *head,
            *wrap(f"{_TITLES[result.verdict]}: {result.message}"),
            *wrap(_server(result), "  "),
        ],
        [*_paths(result.rows), *_notes(result)],
        verdict_lines(result.required, False) if result.required else [],
        list(_answers(result)),
        _latency(result.rows),
        caveat_lines(result.caveats),
    )


def _server(result: Acceptance) -> str:
    engine = result.setup.engine
    name = " ".join(filter(None, (engine.name, engine.version))) or "The server"
    if result.warm:
        has_answered = any(answer.text is not None for answer in result.answers) or any(
            row.warm_up and row.warm_up.completed for row in result.rows
        )
        start = "was already running (warm)" if has_answered else "answered nothing"
    elif result.cold_start_s is None:
        start = "did not come up"
    else:
        start = f"started in {result.cold_start_s:,.1f} s"
    text = f"{name} {start}."
    if engine.requested_mode or engine.effective_mode:
        text += (
            f" Graph mode: {engine.request or NOT_KNOWN} requested, "
            f"{engine.effective_mode or NOT_KNOWN} resolved"
        )
        sizes = engine.captured_sizes
        text += "." if sizes is None else f", {counted(len(sizes), 'size')} captured."
    return text


def _paths(rows: list[Row]) -> list[str]:
    def cells(row: Row) -> list[str]:
        status = row.status.replace("-", " ")
        if row.steps is None:
            return [row.name, status, NOT_KNOWN, NOT_KNOWN, NOT_KNOWN]
        batch = number(row.steps.requests.median) if row.steps.requests else NOT_KNOWN
        return [row.name, status, f"{row.steps.steps:,}", batch, row.steps.path_text]

    return table([["Workload", "shape", "steps", "requests", "path"], *map(cells, rows)], (0, 1, 4))


def _notes(result: Acceptance) -> Iterator[str]:
    notes: dict[str, list[str]] = {}
    for row in result.rows:
        said = [f"{row.reason}."] if row.reason else []
        if row.steps and row.steps.draft_paths:
            said.append(f"the draft's path is {shares_text(row.steps.draft_paths)}.")
        if row.steps and set(row.steps.reasons) - {"graph-matches"}:
            said.append(f"the engine's reason is {shares_text(row.steps.reasons)}.")
        for note in said:
            notes.setdefault(note, []).append(row.name)
    for note, names in notes.items():
        yield from wrap(f"{', '.join(names)}: {note}", "- ")


def _answers(result: Acceptance) -> Iterator[str]:
    yield from wrap(f"Answers {_TITLES[result.correctness]}: {result.correctness_message}.")
    notes: dict[str, list[str]] = {}
    for answer in sorted(result.answers, key=lambda answer: answer.verdict != "failed"):
        if answer.reason:
            notes.setdefault(_note(answer), []).append(answer.name)
    for one in sorted(result.agreements or (), key=lambda one: one.outcome != "differs"):
        if one.outcome != "same":
            notes.setdefault(f"{one.outcome.replace('-', ' ')}: {one.message}", []).append(one.name)
    for note, names in list(notes.items())[:_MOST_ANSWERS]:
        yield from wrap(f"{some_of([name[:_QUOTED] for name in names], 5)}: {note}", "- ")
    if len(notes) > _MOST_ANSWERS:
        yield f"- And {len(notes) - _MOST_ANSWERS:,} more, in accept.json."


def _note(answer: Answer) -> str:
    is_quoted = answer.text and answer.verdict != "passed" and not answer.random_weights
    if not (is_quoted and answer.text):
        return f"{answer.reason}."
    cut = "..." if answer.text[_QUOTED:] else ""
    return f"{answer.reason}. It said {answer.text[:_QUOTED]!r}{cut}"


def _latency(rows: list[Row]) -> list[str]:
    def ms(values: Distribution | None, figure: str = "median") -> str:
        value = getattr(values, figure, None)
        return milliseconds(None if value is None else value * 1e6)

    def rate(value: float | None) -> str:
        return NOT_KNOWN if value is None else f"{value:,.{2 if value < 10 else 1}f}"

    lines = [
        [
            row.name,
            f"{row.load.input_tokens}+{row.load.output_tokens}",
            f"{row.load.concurrency}",
            f"{latency.completed:,}",
            *map(ms, (latency.ttft_ms, latency.tpot_ms, latency.itl_ms)),
            ms(latency.itl_ms, "p99"),
            *map(rate, (latency.request_throughput, latency.output_throughput)),
            rate(latency.total_token_throughput),
        ]
        for row in rows
        if (latency := row.latency) and latency.completed
    ]
    if not lines:
        return []
    repeats = counted(max(len(row.repeats) for row in rows), "repeat")
    heads = [
        ["", "tokens", "at", "", "TTFT", "TPOT", "ITL", "ITL", "", "output", "total"],
        ["Workload", "in+out", "once", "done", "ms", "ms", "ms", "p99", "req/s", "tok/s", "tok/s"],
    ]
    return [f"Latency: medians over {repeats}, excluding warm-up", *table(heads + lines)]
