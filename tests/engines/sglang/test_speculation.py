"""Target and draft within one step, around an imitation of SGLang's speculative workers."""

import pytest

from tests.support.common import as_json, run, steps_of
from tests.support.engine_hooks import DECISION, both_layouts, server_of, table
from tests.support.recordings import caveats

COUNTS = [
    f"{model}_{kind}_launches" for model in ("target", "draft") for kind in ("graph", "kernel")
]


@pytest.fixture
def serve(record):
    return server_of(record)


@both_layouts
def test_a_replayed_target_with_an_eager_draft_shows_both(serve, old):
    program = "scheduler.serve(prefill(16)); scheduler.serve(decode(3))"
    folder = serve(program, old=old, algorithm="EAGLE", draft_replays=False)
    assert table(folder, [*DECISION, "draft_path"]) == [
        ("prefill", 1, 16, 16, "piecewise", "piecewise-mode", "piecewise", "eager"),
        ("decode", 3, 12, 16, "full", "graph-matches", "full", "eager"),
    ]
    assert table(folder, COUNTS) == [(3, 1, 0, 20), (1, 1, 0, 40)]
    assert run("verify", folder).returncode == 0
    engine = as_json("report", folder)["engine"]
    assert (engine["speculative_method"], engine["captured_sizes"]) == ("eagle", [4, 16, 32, 1024])
    assert "could not record" not in caveats(folder)


@both_layouts
def test_a_replayed_draft_does_not_pass_for_its_eager_target(serve, old):
    folder = serve("scheduler.serve(decode(257))", old=old, algorithm="EAGLE")
    assert table(folder, DECISION) == [
        ("decode", 257, 1028, 1028, "eager", "above-capture-size", "eager")
    ]
    assert table(folder, ["draft_path", *COUNTS]) == [("full", 0, 10, 2, 0)]
    assert run("verify", folder).returncode == 1


def test_a_draft_that_is_only_partly_marked_does_not_pass_for_its_target(serve):
    change = """
own = EagleDraftWorker
own.renamed = own.draft; del own.draft
SpeculativeWorker.methods = lambda self: (
    self.draft_worker.renamed, self.draft_worker._draft_extend_for_decode, None
)"""
    folder = serve("scheduler.serve(decode(257))", change, algorithm="EAGLE")
    assert table(folder, ["declared_path", "path", "draft_path"]) == [("eager", "full", "full")]
    assert run("verify", folder).returncode == 3


@pytest.mark.parametrize(("algorithm", "code"), [("EAGLE", 3), ("NGRAM", 0)])
def test_steps_marked_by_ranges_cannot_tell_a_draft_from_its_target(record, algorithm, code):
    program = f"""
        from tests.support.programs.fake_sglang import *
        scheduler = start(gpu=gpu, algorithm={algorithm!r})
        with gpu.range("turn"):
            scheduler.serve(decode(2))
        """
    result = run("verify", record(program, "--step", "turn"))
    assert (result.returncode, "--step" in result.stdout) == (code, code == 3)


def test_ragged_verification_has_the_tokens_that_were_verified_if_the_host_knows_them(serve):
    program = """
        for total in 5, None:
            layout = Fields(total_verify_tokens=total)
            scheduler.serve(decode(2, spec_info=Fields(ragged_verify_layout=layout)))
        """
    assert table(serve(program, algorithm="DFLASH"), ["tokens"]) == [(5,), (None,)]


def test_ngrams_have_no_draft_model(serve):
    folder = serve("scheduler.serve(decode(2))", algorithm="NGRAM")
    names = ["kind", "tokens", "padded_tokens", "path", "draft_path"]
    assert table(folder, names) == [("decode", 8, 16, "full", None)]
    assert "could not record" not in caveats(folder)


def test_a_draft_that_uses_the_targets_runner_is_still_the_draft(serve):
    folder = serve("scheduler.serve(decode(2, refused=True))", algorithm="UNO")
    names = ["tokens", "declared_path", "path", "draft_path"]
    assert table(folder, names) == [(8, "eager", "eager", "full")]


def test_a_worker_whose_draft_is_known_only_by_its_forwards_is_reported(serve):
    folder = serve("scheduler.serve(decode(2))", algorithm="DFLASH")
    assert table(folder, COUNTS) == [(1, 1, 0, 20)]
    assert "could not record all of the draft model's launches" in caveats(folder)


def test_the_hooks_keep_nothing_of_the_engine_alive(serve):
    program = """
        import gc, weakref
        gc.disable()
        batch = decode(2)
        scheduler.serve(batch)
        runner = scheduler.tp_worker.model_runner
        held = [scheduler, runner, runner.for_decode, scheduler.draft_worker, batch.input_ids]
        held = list(map(weakref.ref, held))
        del scheduler, runner, batch
        assert [reference() for reference in held] == [None] * 5
        """
    assert len(steps_of(serve(program, algorithm="EAGLE"))) == 1


def test_the_engines_own_error_reaches_it_and_the_next_step_is_whole(serve):
    program = """
        real = settings.gpu
        settings.gpu = Fields(replay=lambda graph: 1 / 0)
        try:
            scheduler.serve(decode(1))
        except ZeroDivisionError:
            settings.gpu = real
            scheduler.serve(decode(1))
        """
    rows = table(serve(program, algorithm="EAGLE"), ["declared_path", "path", "draft_path"])
    assert rows[1][:2] == ("full", "full") and rows[1][2] is not None
