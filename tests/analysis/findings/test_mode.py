"""`mode-downgraded`, and the log messages that give its cause."""

import logging
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuprobe.engines.downgrades import downgrades_in_log, read_downgrade
from gpuprobe.model.engine import Downgrade, Engine
from tests.support.common import real_trace
from tests.support.served_steps import Served, findings_of, vllm

FLASHINFER = Downgrade("speculation-with-backend", "FlashInferBackend", "PIECEWISE")


def finding_of(engine, path="piecewise"):
    ranks = [Served(rank).steps(1, "piecewise", kind="prefill").steps(5, path) for rank in (0, 1)]
    return findings_of(*ranks, engine=engine).get("mode-downgraded")


def sglang(effective, *downgrades):
    modes = {"requested_mode": "decode=full,prefill=breakable", "effective_mode": effective}
    return Engine(name="sglang", version="0.5.23", downgrades=list(downgrades), **modes)


def test_decode_that_lost_its_full_graphs_names_the_backend():
    found = finding_of(vllm(effective_mode="PIECEWISE", downgrades=[FLASHINFER]))
    assert found.severity == "warning"
    assert found.message.startswith("vLLM says that it runs PIECEWISE in place of FULL_AND_PIECE")
    assert "FlashInfer attention" in found.message
    assert found.advice == "Compare one run with `--attention-backend TRITON_ATTN`."
    assert [found.evidence[name] for name in ("ranks", "steps", "first_step")] == [[0, 1], 5, 1]


def test_triton_is_not_offered_in_place_of_an_mla_backend():
    mla = Downgrade("speculation-with-backend", "CutlassMLABackend", "PIECEWISE")
    found = finding_of(vllm(effective_mode="PIECEWISE", downgrades=[mla]))
    assert found.advice == "Compare one run without `--speculative-config`."


@pytest.mark.parametrize("downgrades", [None, [Downgrade("attention-fusion", mode="FULL")]])
def test_no_cause_is_guessed_from_the_backend_or_an_overtaken_change(downgrades):
    engine = vllm(effective_mode="PIECEWISE", attention_backend="FLASHINFER", downgrades=downgrades)
    found = finding_of(engine)
    assert found.message.endswith("The cause is not known.")
    assert found.evidence["downgrade"] is None


def test_an_unfamiliar_cause_is_quoted():
    words = Downgrade(**read_downgrade("Cuda graph is disabled because --enable-mis is set."))
    other_phase = Downgrade("decode-server", mode="prefill=disabled")
    found = finding_of(sglang("decode=disabled,prefill=disabled", other_phase, words), "eager")
    assert found.severity == "warning" and '"Cuda graph is disabled because' in found.message


@pytest.mark.parametrize(
    ("engine", "path", "words"),
    [
        (vllm(effective_mode="FULL_DECODE_ONLY"), "full", "decode has full graphs"),
        (sglang("decode=full,prefill=disabled"), "full", "decode has full graphs"),
        (vllm(effective_mode="PIECEWISE"), "full", "Yet every decode step replayed a full graph"),
        (
            vllm(effective_mode="NONE", downgrades=[Downgrade("platform", "cpu", "NONE")]),
            *("eager", "no CUDA graphs on the cpu platform"),
        ),
    ],
)
def test_a_downgrade_that_takes_nothing_from_decode_is_no_warning(engine, path, words):
    found = finding_of(engine, path)
    assert found.severity == "info" and words in found.message


@pytest.mark.parametrize(
    "engine",
    [
        vllm(),
        vllm(effective_mode="NONE", enforce_eager=True),
        vllm(requested_mode="PIECEWISE", effective_mode="PIECEWISE"),
        vllm(requested_mode=None, effective_mode="PIECEWISE"),
        vllm(effective_mode=None),
    ],
)
def test_a_mode_that_was_asked_for_or_is_not_known_raises_nothing(engine):
    assert finding_of(engine) is None


def test_the_front_ends_causes_are_kept_beside_the_workers():
    front = Downgrade("pooling", mode="PIECEWISE")
    engine = Engine(downgrades=[FLASHINFER])
    for other in [front], [FLASHINFER], None:
        engine.fill_from(Engine(downgrades=other))
    assert engine.downgrades == [FLASHINFER, front]


def test_a_real_log_gives_its_one_cause():
    lines = real_trace("logs/vllm-0.25-downgraded.log").read_text().splitlines()
    (found,) = filter(None, (read_downgrade(line.split("] ", 1)[-1]) for line in lines))
    assert Downgrade(**found | {"message": None}) == FLASHINFER


@pytest.mark.parametrize(
    ("message", "cause", "mode"),
    [
        (
            "Cudagraph mode FULL_AND_PIECEWISE is not compatible with compilation mode 0."
            "Overriding to NONE.",
            *("compilation-mode", "NONE"),
        ),
        (
            "CUDA graphs are not supported with stock torch.compile. Overriding cudagraph_mode "
            "FULL_AND_PIECEWISE to NONE.",
            *("compilation-mode", "NONE"),
        ),
        (
            "KV connector X requires PIECEWISE CUDA graph mode. Overriding cudagraph_mode from "
            "FULL to PIECEWISE.",
            *("kv-connector", "PIECEWISE"),
        ),
        ("DeepEP: Disabling CUDA Graphs since they are incompatible.", "deepep", "NONE"),
        ("Cuda graph is disabled because deepep_mode=`normal`", "deepep", "decode=disabled"),
        ("Disable prefill CUDA graph because of LoRA", "other", "prefill=disabled"),
        ("Disable draft prefill CUDA graph because of its model", None, None),
        ("Cudagraph is disabled under eager mode", None, None),
        ("Using piecewise cudagraph with empty splitting_ops", None, None),
    ],
)
def test_log_messages(message, cause, mode):
    found = read_downgrade(message) or {}
    assert (found.get("cause"), found.get("mode")) == (cause, mode)


def test_watching_the_log_changes_nothing_in_it(caplog):
    facts, factory = [], logging.getLogRecordFactory()
    with downgrades_in_log(SimpleNamespace(facts=lambda downgrade: facts.append(downgrade))):
        for _ in range(50):
            logging.getLogger("engine").warning("Cuda graph is disabled because of %s", "x")
    assert logging.getLogRecordFactory() is factory
    assert len(caplog.records) == 50 and caplog.records[0].filename == Path(__file__).name
    assert [found["message"] for found in facts] == ["Cuda graph is disabled because of x"] * 8
