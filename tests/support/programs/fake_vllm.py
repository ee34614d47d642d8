"""A few classes shaped like vLLM's, for the cases that the real one cannot show on a CPU.

Tests install this file as `vllm.v1.worker.gpu_worker`.
"""

import weakref
from enum import Enum
from types import SimpleNamespace as Fields

Mode = Enum("Mode", "NONE PIECEWISE FULL FULL_DECODE_ONLY FULL_AND_PIECEWISE")
SIZES = [1, 4, 8]
PROMPT_TOKENS = 1000  # of each request that is in the cache
# A test that wants graphs sets this. It is called with the model's name and the batch's descriptor.
capture = Fields(graph=lambda model, descriptor: None)


def scheduled(new=(), cached=(), drafts=0, computed=0, padded=False):
    """`new` holds token counts, and `cached` pairs of token count and outputs so far.

    The new requests come with `computed` tokens in the cache, and have drafts if `padded`.
    """
    counts = {f"new{i}": tokens for i, tokens in enumerate(new)}
    counts |= {f"old{i}": tokens for i, (tokens, _) in enumerate(cached)}
    old = [request for request in counts if request.startswith("old")]
    arrivals = [request for request in counts if request.startswith("new")]
    drafting = old + arrivals * padded if drafts else []
    return Fields(
        num_scheduled_tokens=counts,
        total_num_scheduled_tokens=sum(counts.values()),
        scheduled_new_reqs=[Fields(req_id=r, num_computed_tokens=computed) for r in arrivals],
        scheduled_cached_reqs=Fields(
            req_ids=old,
            num_output_tokens=[n for _, n in cached],
            num_computed_tokens=[PROMPT_TOKENS + n for _, n in cached],
        ),
        scheduled_spec_decode_tokens={request: [0] * drafts for request in drafting},
        scheduled_encoder_inputs={},
    )


class GraphManager:
    def __init__(self, model):
        self.model = model
        self._capture_descs = {
            mode: [Fields(num_tokens=size, cg_mode=mode) for size in sizes]
            for mode, sizes in ((Mode.PIECEWISE, SIZES), (Mode.FULL, SIZES[:2]))
        }

    def capture(self, create_forward_fn):
        for descriptors in self._capture_descs.values():
            for descriptor in descriptors:
                create_forward_fn(descriptor)
                create_forward_fn(descriptor)()


class ModelGraphManager(GraphManager):
    def capture(self):
        super().capture(lambda descriptor: lambda: capture.graph(self.model, descriptor))


class Speculator:
    def capture(self):
        ModelGraphManager("draft").capture()

    def propose(self, draft):
        draft()


class Runner:
    verified_tokens = None  # under adaptive verification
    kv_cache_config = Fields(kv_cache_groups=[])
    model = Fields(named_modules=lambda **_: [])

    def __init__(self, config):
        self.speculator = config.speculative_config and Speculator()
        self.compilation_config = config.compilation_config
        self.attn_groups = [[Fields(backend=Fields(get_name=lambda: "FLASH_ATTN"))]]
        self.cudagraph_manager = ModelGraphManager("target")

    def get_model(self):
        return self.model

    def capture_model(self, *, profile_only=False):
        self.cudagraph_manager.capture()
        if self.speculator:
            self.speculator.capture()

    def prepare_inputs(self, scheduler_output, batch_req_state, batch_desc, num_active_loras):
        tokens = self.verified_tokens or scheduler_output.total_num_scheduled_tokens
        return Fields(num_tokens=tokens, num_tokens_after_padding=batch_desc.num_tokens)

    def execute_model(self, scheduler_output, intermediate_tensors=None, dummy_run=False):
        worker = self.worker()
        if not dummy_run:
            if not worker.choice:
                return "an output"
            self.prepare_inputs(scheduler_output, None, worker.choice, 0)
        worker.forward()

    def sample_tokens(self, grammar_output):
        worker = self.worker()
        worker.sample()
        if worker.draft:
            self.speculator.propose(worker.draft)
        return "an output"


class Worker:
    """`forward`, `sample` and `draft` are called where the real one launches its work."""

    def __init__(
        self,
        forward=lambda: None,
        sample=lambda: None,
        draft=None,
        rank=0,
        replica=0,
        sizes=(1, 1, 1),
    ):
        tensor, pipeline, replicas = sizes
        self.forward, self.sample, self.draft, self.rank = forward, sample, draft, rank
        self.vllm_config = Fields(
            speculative_config=draft and Fields(method="eagle", num_speculative_tokens=3),
            scheduler_config=Fields(
                max_num_seqs=8, max_num_batched_tokens=24, async_scheduling=True
            ),
            lora_config=None,
            model_config=Fields(enforce_eager=False, is_encoder_decoder=False),
            compilation_config=Fields(
                cudagraph_mode=Mode.FULL_AND_PIECEWISE,
                cudagraph_capture_sizes=SIZES,
                static_forward_context={},
            ),
            parallel_config=Fields(
                world_size=tensor * pipeline,
                tensor_parallel_size=tensor,
                pipeline_parallel_size=pipeline,
                data_parallel_size=replicas,
                data_parallel_index=replica,
                distributed_executor_backend="mp",
            ),
        )

    def init_device(self):
        self.model_runner = Runner(self.vllm_config)
        self.model_runner.worker = weakref.ref(self)

    def get_model(self):
        return self.model_runner.get_model()

    def load_model(self):
        pass

    def determine_available_memory(self):
        self.model_runner.capture_model(profile_only=True)

    def initialize_from_config(self):
        pass

    def compile_or_warm_up_model(self):
        self.model_runner.capture_model()
        self.serve(scheduled(new=[5]), "NONE", 5)

    def execute_model(self, scheduler_output):
        return self.model_runner.execute_model(scheduler_output, None)

    def sample_tokens(self, grammar_output):
        return self.model_runner.sample_tokens(grammar_output)

    def execute_dummy_batch(self):
        self.model_runner.execute_model(scheduled(new=[1]), dummy_run=True)

    def start(self):
        self.init_device()
        self.load_model()
        self.determine_available_memory()
        self.initialize_from_config()
        self.compile_or_warm_up_model()
        return self

    def serve(self, output, mode=None, padded=None, directly=False):
        """The older Ray executor calls the runner `directly`."""
        called = self.model_runner if directly else self
        self.choice = mode and Fields(cg_mode=Mode[mode], num_tokens=padded)
        result = called.execute_model(output) or called.sample_tokens(None)
        assert result == "an output"
