"""The allow-list: what a setting may hold, by its name. A name that is not here holds no text."""

from __future__ import annotations

import re
from enum import Enum, auto
from functools import lru_cache


class Holds(Enum):
    CREDENTIAL = auto()  # Not even a number or a switch is harmless.
    UNKNOWN = auto()  # a switch or a short number
    QUANTITY = auto()  # or a number of any length
    CHOICE = auto()  # or words, as FLASH_ATTN
    PLACE = auto()  # or a model, a path, an address, a class or a list of devices


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Anywhere in a name, and glued to what comes before, as in PGPASSWORD.
_CREDENTIAL = re.compile(
    r"(?:(?<!hot)(?<!_p)key|token|secret|passw(?:or)?d|pass_?phrase|passcode|credential|auth"
    r"|authorization|cookie|bearer|jwt|signature)\d*(?:_|$)"
    r"|(?:api_?key|secret|password|credential|cookie|header)s(?:_|$)"
    r"|(?:^|_)(?:keys|creds?|pin|otp|pw|psk|pat|dsn|salt)$|_pwd$|(?:auth|access|api)_tokens$"
    r"|^(?:\w*(?:db|pg|ssh|user|admin|redis|smtp|proxy|nccl|vllm|sglang)_?)?pass$"
)
# Where a token is a model's, or a key a cache's.
_NO_CREDENTIAL = re.compile(
    r"(?:^|(?<=_))(?:(?:per|max|min|num|bos|eos|pad|unk|mask|first|next|stop|draft|multi|to)_token"
    r"|token(?=_(?:id|map|budget|limit|count|size|usage|mode|threshold|bucket|ratio|block"
    r"|latency|distribution)s?(?:_|$))"
    r"|(?:max|num|cache)_keys?|key_value|pin_memory|(?:allowed|request|request_id)_headers"
    r"|allow_credentials)(?=_|$)"
)
# argparse takes any beginning of these for the whole.
_CREDENTIAL_FLAGS = _words("api_key admin_api_key hf_token password secret token")
_QUANTITIES = _words("""
    bytes size sizes buffsize chunksize len length tokens blocks seqs max min num limit threshold
    timeout interval ms ns us sec seconds seed memory mem budget capacity buckets steps count
""")
# The last word of a name, since every release of an engine adds such settings.
_CHOICES = _words("""
    backend backends dtype mode method policy strategy format parser algorithm algo proto protocol
    layout level levels precision impl quant quantization compiler kernel kernels transport role
    ops family subsys runner activities
""")
_CHOICES_BY_NAME = _words("""
    compilation task convert device device_config device_type target_device platform profiler
    communicator publisher pooling_type seq_pooling_type tok_pooling_type model_type rope_type
    rope_scaling_type dynamic_shapes_config_type mm_processor_cache_type mm_processor_device
    mm_tensor_ipc kv_buffer_device ec_buffer_device collect_detailed_traces compile_sizes
    rms_norm fused_add_rms_norm rotary_embedding rotary_embedding_query_only gelu_and_mul_sparse
    activation dbo_schedule split_k_reduction boundary_reduction pt_load_map_location
    lora_target_modules target_modules cpu_offload_params offload_params allowed_methods
    cuda_graph_backend_decode cuda_graph_backend_prefill log_level_http sampling_defaults
    kv_canary kv_canary_real_data speculative_ngram_match_type trace_modules weight_version
    flashinfer_a2a_dispatch_type rl_on_policy_target hf_chat_template_name completion_template
    cuda_device_order cuda_module_loading cuda_arch_list cuda_alloc_conf pytorch_alloc_conf
    cublas_workspace_config nvidia_driver_capabilities torch_logs distributed_debug
    nccl_debug nccl_net nccl_net_force_merge nccl_no_cache omp_proc_bind omp_places ucx_tls
    allowed_headers flash_attn_version runner_type device_ids
    plugins usage_source logging_stream deep_gemm_warmup main_cuda_version
    formatter proton_context proton_data retraction_backup
    nsa_prefill nsa_decode torchao_config reasoning_effort gemm_type channel_type moe_requant
    network ipc runtime pull restart gres partition mpi cpu_bind
""")
_PLACES = _words("""
    model model_path model_tag model_name model_id model_weights served_model_name spec_model
    draft_model draft_model_path tokenizer tokenizer_path revision architectures
    config config_path config_file generation_config chat_template
    download_dir cache_dir cache_root dump_path dump_dir profiler_dir file_storage_path
    allowed_local_media_path quantization_param_path kt_weight_path speculative_token_map
    init_expert_location deepep_config root_path ssl_certfile ssl_keyfile ssl_ca_certs
    lora_modules lora_paths lora_modules_name lora_modules_path lora_paths_lora_name lora_path
    worker_cls worker_extension_cls scheduler_cls logits_processors middleware ignore_patterns
    kv_connector ec_connector connector_module_path parser_plugin io_processor_plugin
    allowed_origins allowed_media_domains encoder_urls tool_server custom_labels_header
    host uds master_addr master_ip host_ip dist_init_addr data_parallel_address rdzv_endpoint
    otlp_traces_endpoint ib_device numa_bind_cpus cpu_omp_threads_bind
    visible_devices gpus net_devices ifname ib_hca hca_list ib_addr_range
    nccl_comm_id nccl_ras_addr nccl_debug_file nccl_topo_file nccl_graph_file nccl_conf_file
    topo_dump_file graph_dump_file net_plugin tuner_plugin profiler_plugin gin_plugin env_plugin
    rma_plugin so_path tuned_config_folder cuda_home cuda_path ptxas_path hf_home
    ld_library_path ld_preload pythonpath volume workdir chdir env_file entrypoint
""")
_SHORT_FLAGS = {
    "-q": "quantization",
    "-cc": "compilation_config",
    "-O": "compilation_config",
    "-ac": "attention_config",
    "-sc": "speculative_config",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-v": "volume",
}
# The flags that take several words of text.
_LISTS = re.compile(r"served_model|lora_|logits_proc|ignore_pat|_ops\b|_params\b|numa_bind")


def _spelled(name: str) -> str:
    """apiKey, --api-key, API_KEY and api.key are one name."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.sub(r"[^a-z0-9]+", "_", name).strip("_")


def is_credential(name: str) -> bool:
    parts = (_NO_CREDENTIAL.sub("x", _spelled(part)) for part in name[:1000].split("."))
    return any(map(_CREDENTIAL.search, parts))


def is_short_flag(word: str) -> bool:
    return word.partition(".")[0] in _SHORT_FLAGS


def takes_several(flag: str) -> bool:
    return bool(_LISTS.search(_spelled(flag)))


@lru_cache(maxsize=4096)
def holds(name: str) -> Holds:
    """`name` is a flag with its dashes, a variable, or nested fields joined by dots."""
    head, dot, rest = name[:1000].partition(".")
    spelled = _spelled(_SHORT_FLAGS.get(head, head) + dot + rest)
    may_be_cut = name.startswith("--") and not dot and spelled not in _PLACES
    if is_credential(name) or (
        may_be_cut and spelled and any(flag.startswith(spelled) for flag in _CREDENTIAL_FLAGS)
    ):
        return Holds.CREDENTIAL
    words = spelled.split("_")
    endings = {"_".join(words[first:]) for first in range(len(words))}
    # A short name is a setting as a whole, and says little as the end of another: `--vault-config`.
    field = _spelled(name.rpartition(".")[2])
    endings = {e for e in endings if "_" in e or e in (field, "model", "revision", "ifname")}
    endings |= {spelled, re.sub("^(?:vllm|sglang)_", "", spelled)}
    if endings & _PLACES:
        return Holds.PLACE
    if endings & _CHOICES_BY_NAME or words[-1] in _CHOICES:
        return Holds.CHOICE
    if _QUANTITIES.intersection(words):
        return Holds.QUANTITY
    if may_be_cut and len(spelled) > 3:
        if any(known.startswith(spelled) for known in _PLACES):
            return Holds.PLACE
        if len(words[-1]) > 3 and any(known.startswith(words[-1]) for known in _CHOICES):
            return Holds.CHOICE
    return Holds.UNKNOWN
