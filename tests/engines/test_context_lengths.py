"""Each step's context length, from the hooks and from the engines' own labels."""

import pytest

from gpuprobe.analysis.steps.labels import any_label
from gpuprobe.util.columns import UNKNOWN
from tests.support.common import column, steps_of
from tests.support.engine_hooks import WORKER, server_of
from tests.support.recordings import caveats


def lengths(folder):
    return column(steps_of(folder), "context_tokens")


def test_vllm_counts_cached_tokens_new_ones_and_drafts(record, site):
    program = """
worker = Worker().start()
worker.serve(scheduled(new=[30, 5], computed=16), "NONE", 35)
worker.serve(scheduled(cached=[(4, 2), (4, 7)], drafts=3), "FULL", 8)
worker.serve(scheduled())
worker.execute_dummy_batch()
changed = scheduled(cached=[(1, 2)])
del changed.scheduled_cached_reqs.num_computed_tokens
worker.serve(changed, "FULL", 1)
"""
    folder = record(WORKER + program, env=site())
    assert lengths(folder) == [35 + 32, 1002 + 1007 + 8, 0, 0, None]
    assert steps_of(folder)[-1]["kind"] == "decode"
    assert "could not record the context lengths" in caveats(folder)


@pytest.mark.parametrize(
    ("algorithm", "decoded"), [("NONE", 2000), ("EAGLE", 2000 + 8), ("DFLASH", None)]
)
def test_sglang_counts_what_its_host_knows(record, algorithm, decoded):
    program = """
        scheduler.serve(prefill(30))
        scheduler.serve(decode(2, seq_lens_sum=2000))
        scheduler.serve(decode(2, seq_lens_sum=None))
        """
    assert lengths(server_of(record)(program, algorithm=algorithm)) == [1030, decoded, None]


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("execute_9_context_1(sq7sk107sqsq49sqsk749)_generation_2(sq2sk50sqsq2sqsk50)", 157),
        ("execute_2_context_0(sq0sk0sqsq0sqsk0)_generation_2(sq2sk50sqsq2sqsk50)", 50),
        ("execute_context_0(0)_generation_2(2)", UNKNOWN),
        ("execute_new_0_cached_2", UNKNOWN),
        ("step[DECODE bs=2 g_sq=2 g_sqsq=2 g_sqsk=50 g_sk=50 forward_id=3]", 50),
        ("step[VERIFY bs=2 g_sq=8 g_sqsq=32 g_sqsk=200 g_sk=50]", 58),
        ("step[MIXED bs=3 c=1 g=2 c_sq=7 c_sk=107 c_sqsq=49 c_sqsk=749 g_sq=2 g_sk=50]", 157),
        ("step[VERIFY bs=2]", UNKNOWN),
    ],
)
def test_only_a_detailed_label_has_it(label, expected):
    assert any_label(label).context_tokens == expected


def test_a_program_gives_it_for_its_own_steps(record):
    folder = record("""
        with step("decode", requests=2, context_tokens=3 << 29):
            gpu.kernel()
        with step("decode", requests=2):
            gpu.kernel()
        """)
    assert lengths(folder) == [3 << 29, None]


def test_a_recorded_label_gives_it_to_its_step(record):
    program = """
        with gpu.range("step[DECODE bs=2 g_sq=2 g_sqsq=2 g_sqsk=50 g_sk=50]"):
            gpu.kernel()
        """
    assert lengths(record(program, "--step", "step")) == [50]
