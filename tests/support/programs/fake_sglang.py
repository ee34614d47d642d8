"""A few classes shaped like SGLang's, for the cases that the real one cannot show on a CPU.

    scheduler = start()             # under `gpuprobe record`, with the hooks in place
    batch = decode(8)
    scheduler.serve(batch)          # one step; the batch can be served again

Nothing is launched unless `start` is given the stand-in's `gpu`.
"""

import sys
import weakref
from enum import Enum
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace as Fields

Mode = Enum("Mode", "EXTEND DECODE MIXED IDLE TARGET_VERIFY PREBUILT DLLM_EXTEND")
Algorithm = Enum("Algorithm", "NONE EAGLE NGRAM DFLASH UNO")
DECODE_SIZES, PREFILL_SIZES = [1, 4, 8, 256], [4, 16, 64]
TARGET_KERNELS, DRAFT_KERNELS, VERIFIED_TOKENS = 9, 20, 4
CACHED_TOKENS = 1000  # of each request
DEFAULTS = {
    "old": False,  # 0.5.9's layout
    "gpu": None,
    "decode": "full",
    "prefill": "breakable",
    "flag": False,  # --disable-cuda-graph
    "algorithm": "NONE",
    "draft_replays": True,
    "attention_dp": False,
    "role": "null",  # in prefill-decode disaggregation
    **{"tp_size": 1, "pp_size": 1, "dp_size": 1, "tp_rank": 0, "pp_rank": 0, "dp_rank": None},
}
settings = Fields(**DEFAULTS)


class Tensor:
    """Has a shape and no values: on a GPU, reading one would wait."""

    def __init__(self, length):
        self.shape = (length,)


def batch_of(mode, requests, tokens, refused=False, **fields):
    """Serves as ScheduleBatch and ForwardBatch. Graph runners turn down one that is `refused`."""
    absent = "input_embeds replace_embeds spec_info global_num_tokens_cpu inner_idle_batch"
    absent += " decoding_reqs"
    usual = dict.fromkeys(absent.split()) | {"capture_hidden_mode": 0, "return_logprob": False}
    usual["seq_lens_sum"] = CACHED_TOKENS * requests + tokens
    return Fields(
        forward_mode=Mode[mode],
        reqs=[Fields(finished=lambda: False) for _ in range(requests)],
        batch_size=requests,
        input_ids=Tensor(tokens),
        extend_num_tokens=tokens if mode in ("EXTEND", "MIXED") else 999,
        refused=refused,
        **usual | {"has_grammar": False, "synchronised_tokens": None} | fields,
    )


def decode(requests, **fields):
    return batch_of("DECODE", requests, requests, **fields)


def prefill(tokens, requests=1, **fields):
    return batch_of("EXTEND", requests, tokens, **fields)


def recast(requests, **fields):
    """A decode batch, as data-parallel attention leaves it while a peer prefills."""
    batch = prefill(requests, requests, **fields)
    batch.decoding_reqs = batch.reqs
    return batch


def capture(kernels):
    return settings.gpu and settings.gpu.graph_of(kernels)


def launch(kernels=0, graphs=()):
    if settings.gpu:
        for graph in graphs:
            settings.gpu.replay(graph)
        for _ in range(kernels):
            settings.gpu.kernel()


class DecodeCudaGraphRunner:
    capture_num_tokens = None

    def capture_one_shape(self, size):
        return capture(TARGET_KERNELS)


class DecodeGraphs(DecodeCudaGraphRunner):
    capture_bs, max_bs, capture_hidden_mode = DECODE_SIZES, DECODE_SIZES[-1], 0
    is_encoder_decoder = disable_padding = enable_two_batch_overlap = False
    require_mlp_tp_gather = require_mlp_sync = False

    def __init__(self, model_runner):
        self.model_runner = weakref.proxy(model_runner)
        width = 1 if settings.algorithm == "NONE" else VERIFIED_TOKENS
        setattr(self, "num_tokens_per_bs" if settings.old else "captured_req_width", width)
        self.graphs = {size: self.capture_one_shape(size) for size in DECODE_SIZES}

    def accepts(self, batch):
        return batch.batch_size <= self.max_bs and not batch.refused

    def run(self, batch):
        self.bs = next(size for size in DECODE_SIZES if size >= batch.batch_size)
        launch(graphs=[self.graphs[self.bs]])


class PrefillGraphs:
    capture_num_tokens, max_num_tokens, capture_hidden_mode = PREFILL_SIZES, PREFILL_SIZES[-1], 0

    def __init__(self):
        self.graphs = [capture(TARGET_KERNELS // 3) for _ in range(3)]

    def accepts(self, batch):
        return batch.input_ids.shape[0] <= self.max_num_tokens and not batch.refused

    def run(self, batch):
        self.raw_num_tokens = batch.input_ids.shape[0]
        launch(graphs=self.graphs)


class EagerRunner:
    def accepts(self, batch):
        return False


class NoModel:
    def named_modules(self, **options):
        return []


class ModelRunner:
    prefill_attention_backend_str, decode_attention_backend_str = "fa3", "flashinfer"
    device, is_generation = "cuda", True
    model, model_config = NoModel(), Fields(hf_text_config=None)

    def __init__(self, server_args, is_draft_worker=False):
        self.server_args, self.is_draft_worker = server_args, is_draft_worker
        self.load_model()

    def load_model(self):
        pass

    def capture_decode(self):
        self.for_decode = None if settings.decode == "disabled" else DecodeGraphs(self)
        setattr(
            self, "graph_runner" if settings.old else "decode_cuda_graph_runner", self.for_decode
        )

    def capture_prefill(self):
        without = None if settings.old else EagerRunner()
        self.for_prefill = without if settings.prefill == "disabled" else PrefillGraphs()
        name = "piecewise" if settings.old else "prefill"
        setattr(self, f"{name}_cuda_graph_runner", self.for_prefill)

    def forward(self, forward_batch):
        if self.is_draft_worker:
            return launch(DRAFT_KERNELS)
        extends = forward_batch.forward_mode in (Mode.EXTEND, Mode.MIXED)
        graphs = self.for_prefill if extends else self.for_decode
        if forward_batch.synchronised_tokens:  # Data parallelism pads in place, as a prefill.
            forward_batch.input_ids = Tensor(forward_batch.synchronised_tokens)
            graphs = self.for_prefill
        replays = graphs is not None and graphs.accepts(forward_batch)
        if not replays:
            launch(TARGET_KERNELS)
        elif settings.old:
            graphs.replay(forward_batch)
        else:
            graphs.execute(forward_batch)
        return Fields(can_run_graph=replays)


class DraftWorker:
    def __init__(self, target):
        self.target, self.graph = target, capture(DRAFT_KERNELS)
        self.runner = ModelRunner(target.server_args, is_draft_worker=True)

    def run_draft(self, batch):
        launch(graphs=[self.graph]) if settings.draft_replays else self.runner.forward(batch)


class EagleDraftWorker(DraftWorker):
    draft = _draft_extend_for_prefill = _draft_extend_for_decode = DraftWorker.run_draft


class SpeculativeWorker(DraftWorker):
    def __init__(self, target):
        super().__init__(target)
        if settings.algorithm == "EAGLE" and not settings.old:
            self.draft_worker = EagleDraftWorker(target)

    def methods(self):
        """To run before the target verifies, after it, and after a prefill."""
        if hasattr(self, "draft_worker"):
            own = self.draft_worker
            return own.draft, own._draft_extend_for_decode, own._draft_extend_for_prefill
        if settings.algorithm == "EAGLE":
            return self.draft, self.forward_draft_extend_after_decode, self.forward_draft_extend
        drafts = {"DFLASH": self.runner.forward, "UNO": getattr(self, "_run_draft_block", None)}
        return drafts.get(settings.algorithm, id), id, id

    def forward(self, batch):
        draft, after_decode, after_prefill = self.methods()
        if batch.forward_mode == Mode.EXTEND:
            self.target.forward(batch)
            return after_prefill(batch)
        draft(batch)
        tokens = Tensor(batch.batch_size * VERIFIED_TOKENS)
        verify = {"forward_mode": Mode.TARGET_VERIFY, "input_ids": tokens}
        self.target.forward(Fields(**vars(batch) | verify))
        return after_decode(batch)


class Scheduler:
    last_batch = chunked_req = draft_worker = None
    max_running_requests, enable_overlap = 300, True

    def set_up(self, server_args):
        self.server_args, self.disaggregation_mode = server_args, Fields(value=settings.role)
        self.spec_algorithm, self.running_batch = Algorithm[settings.algorithm], Fields(reqs=[])
        self.tp_worker = Fields(model_runner=ModelRunner(server_args))
        self.init_model_worker()

    def init_model_worker(self):
        runner = self.tp_worker.model_runner
        if settings.old:
            runner.init_memory_pool()
            runner.init_device_graphs()
            runner.init_piecewise_cuda_graphs()
        else:
            runner.alloc_memory_pool()
            self.init_all_cuda_graphs()
        if settings.algorithm != "NONE":
            self.draft_worker = SpeculativeWorker(runner)

    def run_batch(self, batch, pp_proxy_tensors=None):
        if batch.forward_mode == Mode.PREBUILT:
            idle = batch.inner_idle_batch
            return self.run_batch(idle) if idle else Fields(delay_sample_func=None)
        (self.draft_worker or self.tp_worker.model_runner).forward(batch)
        if batch.has_grammar:
            return Fields(delay_sample_func=lambda: launch(1))
        launch(1)
        return Fields(delay_sample_func=None)

    def launch_batch_sample_if_needed(self, batch_result):
        if batch_result.delay_sample_func:
            batch_result.delay_sample_func()

    def serve(self, batch):
        result = self.run_batch(batch)
        self.launch_batch_sample_if_needed(result)
        self.last_batch = batch


class ServerArgs:
    model_path, cuda_graph_bs = "model", [*DECODE_SIZES, 512]
    cuda_graph_bs_decode, disable_overlap_schedule = None, False
    speculative_num_draft_tokens, pp_max_micro_batch_size = VERIFIED_TOKENS, 280

    def __init__(self):
        self.disable_cuda_graph = settings.flag
        if settings.old:
            self.tp_size, self.pp_size = settings.tp_size, settings.pp_size
            self.dp_size, self.enable_dp_attention = settings.dp_size, settings.attention_dp
            self.enable_piecewise_cuda_graph = settings.prefill != "disabled"
        self.__post_init__() if settings.old else self.resolve_once()

    def resolve_once(self):
        pass

    def __post_init__(self):
        if settings.old:
            self.disable_cuda_graph |= settings.decode == "disabled"


def _graph_config(decode="full", prefill="breakable"):
    sizes = ServerArgs.cuda_graph_bs
    return Fields(decode=Fields(backend=decode, bs=sizes), prefill=Fields(backend=prefill))


def _parallel():
    replicas, groups = (1, settings.dp_size) if settings.attention_dp else (settings.dp_size, 1)
    sizes = {"dp_size": replicas, "attn_dp_size": groups, "pp_max_micro_batch_size": 280}
    return Fields(**vars(settings) | sizes)


def _take_old_names():
    def __init__(self, server_args, port_args, gpu_id, tp_rank, pp_rank, dp_rank):
        self.set_up(server_args)

    Scheduler.__init__ = __init__
    ModelRunner.init_memory_pool = lambda self: None
    ModelRunner.init_device_graphs = ModelRunner.capture_decode
    ModelRunner.init_piecewise_cuda_graphs = ModelRunner.capture_prefill
    for cls in DecodeGraphs, PrefillGraphs:
        cls.can_run, cls.replay = cls.accepts, cls.run
    if settings.algorithm == "EAGLE":
        for name in "draft", "forward_draft_extend", "forward_draft_extend_after_decode":
            setattr(SpeculativeWorker, name, DraftWorker.run_draft)


def _take_new_names():
    def init_all_cuda_graphs(self):
        self.tp_worker.model_runner.capture_prefill()
        self.tp_worker.model_runner.capture_decode()

    Scheduler.__init__ = lambda self, server_args, port_args: self.set_up(server_args)
    Scheduler.init_all_cuda_graphs = init_all_cuda_graphs
    ModelRunner.alloc_memory_pool = lambda self: None
    ModelRunner.init_decode_cuda_graph = ModelRunner.capture_decode
    for cls in DecodeGraphs, PrefillGraphs:
        cls.can_run_graph, cls.execute = cls.accepts, cls.run
    ServerArgs.cuda_graph_config = None
    for phase in "decode", "prefill":
        setattr(ServerArgs, f"cuda_graph_backend_{phase}", None)
        setattr(ServerArgs, f"disable_{phase}_cuda_graph", False)
    if settings.algorithm == "UNO":
        SpeculativeWorker._run_draft_block = lambda self, batch: self.target.forward(decode(1))


MODULES = {
    "sglang": {"__version__": "9.9"},
    "sglang.srt.server_args": {"ServerArgs": ServerArgs},
    "sglang.srt.managers.scheduler": {"Scheduler": Scheduler},
    "sglang.srt.model_executor.model_runner": {"ModelRunner": ModelRunner},
    "sglang.srt.model_executor.cuda_graph_runner": {"DecodeCudaGraphRunner": DecodeCudaGraphRunner},
    "sglang.srt.entrypoints.http_server": {"_wait_and_warmup": lambda request: request()},
    "sglang.srt.model_executor.cuda_graph_config": {"default_cuda_graph_config": _graph_config},
    "sglang.srt.runtime_context": {
        "get_parallel": _parallel,
        "get_spec": lambda: ServerArgs,
        "get_exec": lambda: Fields(
            graph=Fields(cuda_graph_config=_graph_config(settings.decode, settings.prefill))
        ),
    },
}


class _AsSglang:
    """Serves MODULES by a real import, which is what the hooks wait for."""

    def find_spec(self, name, path=None, target=None):
        ours = name.partition(".")[0] == "sglang"
        return ModuleSpec(name, _AsSglang(), is_package=True) if ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        vars(module).update(MODULES.get(module.__name__, {}))


def start(change=lambda: None, **options):
    """Once in a process. `options` are among DEFAULTS, and `change` runs before the hooks do."""
    vars(settings).update(options)
    if settings.flag:
        settings.decode = settings.prefill = "disabled"
    _take_old_names() if settings.old else _take_new_names()
    change()
    sys.meta_path.append(_AsSglang())
    for name in MODULES:
        import_module(name)
    ranks = (0, settings.tp_rank, settings.pp_rank, settings.dp_rank) if settings.old else ()
    return Scheduler(ServerArgs(), None, *ranks)
