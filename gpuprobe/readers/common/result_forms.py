"""Tells files of results from traces, by their first bytes."""

import re
from pathlib import Path
from typing import Literal

from gpuprobe.readers.torch.json_events import UTF16_MARKS

ResultForm = Literal["acceptance", "benchmark"]
# As in acceptance/result.py, which imports the analysis and so cannot be imported from here.
RESULT = "accept.json"

_ACCEPTANCE = re.compile(r'"document"\s*:\s*"acceptance"')
# Both engines' benchmarks write their arguments first, and the figures may come much later.
_BENCHMARK = re.compile(r'"(?:tokenizer_id|sharegpt_output_len|mean_ttft_ms|request_rate)"\s*:')
_TRACE = re.compile(r'"(?:traceEvents|schemaVersion)"\s*:')


def result_form(path: Path, head: bytes) -> ResultForm | None:
    encoding = "utf-16" if head.startswith(UTF16_MARKS) else "utf-8-sig"
    text = head.decode(encoding, errors="ignore").lstrip()
    if text.startswith("{") and not _TRACE.search(text):
        if _ACCEPTANCE.search(text):
            return "acceptance"
        if len(set(_BENCHMARK.findall(text))) > 1 or '"endpoint_type"' in text[:100]:
            return "benchmark"
    # With nothing left to go by, the name says that a result should have been here.
    return "acceptance" if path.name == RESULT and not _TRACE.search(text) else None
