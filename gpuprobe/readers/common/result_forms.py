"""Tells files of results from traces, by their beginnings."""

import re
from pathlib import Path
from typing import Literal

from gpuprobe.model.manifest import RESULT

ResultForm = Literal["acceptance", "benchmark"]

_ACCEPTANCE = re.compile(r'"document"\s*:\s*"acceptance"')
# Both engines' benchmarks write their arguments first, and the figures may come much later.
_BENCHMARK = re.compile(r'"(?:tokenizer_id|sharegpt_output_len|mean_ttft_ms|request_rate)"\s*:')
_TRACE = re.compile(r'"(?:traceEvents|schemaVersion)"\s*:')


def result_form(path: Path, head: str) -> ResultForm | None:
    text = head.lstrip()
    if text.startswith("{") and not _TRACE.search(text):
        if _ACCEPTANCE.search(text):
            return "acceptance"
        if len(set(_BENCHMARK.findall(text))) > 1 or '"endpoint_type"' in text[:100]:
            return "benchmark"
    # With nothing left to go by, the name says that a result should have been here.
    return "acceptance" if path.name == RESULT and not _TRACE.search(text) else None
