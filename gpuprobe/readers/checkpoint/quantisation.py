"""Which matrices a `quantization_config` packs, and into how many bytes."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import combinations, groupby
from typing import Any, NamedTuple

from gpuprobe.engines.tensor_names import place_of
from gpuprobe.readers.checkpoint.tensor import Tensor

_MOST_RULES, _MOST_PATTERNS = 64, 1000
_ROW = 1 << 40  # a group as long as any row
_PROJECTIONS = re.compile(r".*_proj|(?:shared_)?experts|indexer")
_NEVER_PACKED = ("shared_expert_gate", "weights_proj")
# A multimodal checkpoint has its language model under one of these.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")
_FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
_FUSED |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
_IGNORE_LISTS = (
    *("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude"),
    "llm_int8_skip_modules",
)
_EXPERTS = ["experts"]


class Scheme(NamedTuple):
    bits: int
    scale_bytes: float = 0  # for each block, with its zero point
    columns: int = _ROW  # of a block
    rows: int = 1

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        *copies, rows, columns = shape
        blocks = math.ceil(rows / self.rows) * math.ceil(columns / self.columns)
        return math.prod(copies) * round(rows * columns * self.bits / 8 + blocks * self.scale_bytes)


_MXFP4, _NVFP4, _MXFP8 = Scheme(4, 1, 32), Scheme(4, 1, 16), Scheme(8, 1, 32)
_BY_BLOCK, _BY_ROW = Scheme(8, 4, 128, 128), Scheme(8, 4)
_MODELOPT = {
    **dict.fromkeys(("FP8", "W8A8_SQ_PER_CHANNEL", "INT8"), Scheme(8)),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), _NVFP4),
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), Scheme(4, 4, 128)),
    **{"FP8_PER_CHANNEL_PER_TOKEN": _BY_ROW, "FP8_PB_WO": _BY_BLOCK},
    **{"MXFP8": _MXFP8, "MXFP4": _MXFP4},
}
# These need no more than their name, so an engine can apply them as it loads plain weights.
_BY_NAME = {
    **dict.fromkeys(("fp8_per_tensor", "modelopt_fp8"), Scheme(8)),
    **dict.fromkeys(("fbgemm_fp8", "fp8_per_channel", "w8a8_fp8", "w8a8_int8"), _BY_ROW),
    **{"fp8_per_block": _BY_BLOCK, "mxfp8": _MXFP8},
}


class UnknownQuantisationError(Exception):
    """Its text says what is not understood."""


class _Modules:
    """A list of names, parts of names, wildcards and patterns that begin with `re:`."""

    def __init__(self, entries: list[str]) -> None:
        self._names = {entry.strip(".") for entry in entries}
        patterns = [entry[3:] for entry in entries if entry.startswith("re:")]
        for entry in entries:
            if "*" in entry and not entry.startswith("re:"):
                # "layers.1.*" must not take in layer 10, though "layers.1*" does.
                wild = ".*".join(map(re.escape, entry.split("*")))
                patterns.append(rf"(?:.*\.)?{wild}(?:\.|$)")
        self._matches = _matcher(patterns) if patterns else lambda _: False

    def hold(self, spellings: list[str], parts: set[str]) -> bool:
        return not self._names.isdisjoint(parts) or any(map(self._matches, spellings))


def _matcher(patterns: list[str]) -> Callable[[str], object]:
    """RE2 takes linear time, whatever a file holds."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile("|".join(f"(?:{pattern})" for pattern in patterns), options).match
    except re2.error as error:
        raise UnknownQuantisationError("a pattern in its lists of modules") from error


_Rule = tuple[list[str] | None, Scheme | None]  # for these modules, or for all projections


class Quantisation:
    def __init__(self, fields: dict[str, Any]) -> None:
        try:
            ignored = [entry for name in _IGNORE_LISTS for entry in fields.get(name) or ()]
            rules = [(ignored, None), *_rules(fields)]
            if len(rules) > _MOST_RULES:
                raise UnknownQuantisationError(f"it has over {_MOST_RULES:,} rules")
            entries = (entry for to, _ in rules for entry in to or ())
            if sum("*" in entry or entry.startswith("re:") for entry in entries) > _MOST_PATTERNS:
                raise UnknownQuantisationError(f"it has over {_MOST_PATTERNS:,} patterns")
            self._rules = [(None if to is None else _Modules(to), scheme) for to, scheme in rules]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UnknownQuantisationError("a field is missing or of the wrong type") from error

    def scheme_of(self, module: str) -> Scheme | None:
        """The first rule that holds it decides. `lm_head` is packed only by one that names it."""
        operator = place_of(module)[1]
        may_be_packed = _PROJECTIONS.fullmatch(operator) or operator == "lm_head"
        if not may_be_packed or module.endswith(_NEVER_PACKED):
            return None
        start, _, last = module.rpartition(".")
        names = [module, *([f"{start}.{_FUSED[last]}"] if last in _FUSED else [])]
        spellings = [name.replace("model.", own, 1) for name in names for own in _PREFIXES]
        spellings += ["language_model.lm_head"] * (operator == "lm_head")
        parts = {part for name in spellings for part in _runs(name.split(".")[:16])}
        for modules, scheme in self._rules:
            if modules.hold(spellings, parts) if modules else operator != "lm_head":
                return scheme
        return None

    def applied_to(self, tensor: Tensor) -> Tensor:
        is_matrix = tensor.is_plain and len(tensor.shape) > 1 and not tensor.name.endswith("bias")
        scheme = self.scheme_of(tensor.module) if is_matrix else None
        if scheme is None:
            return tensor
        return tensor._replace(bytes=scheme.bytes_of(tensor.shape), is_plain=False)


def _runs(parts: list[str]) -> Iterator[str]:
    return (".".join(parts[first:end]) for first, end in combinations(range(len(parts) + 1), 2))


def method_of(fields: dict[str, Any]) -> str:
    method = fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else "unnamed")
    return str(method).lower()[:40]


def packs_kv_cache(fields: dict[str, Any]) -> bool:
    """An engine whose KV cache dtype is `auto` may follow it."""
    return bool(fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo"))


def _rules(fields: dict[str, Any]) -> Iterator[_Rule]:
    method = method_of(fields)
    if method in _BY_NAME:
        yield None, _BY_NAME[method]
    elif method == "fp8":
        rows, columns = map(_positive, fields.get("weight_block_size") or (_ROW, _ROW))
        yield None, Scheme(8, 4, columns, rows)
    elif method in ("mxfp4", "gpt_oss_mxfp4"):
        yield _EXPERTS, _MXFP4
    elif method == "experts_int8":
        yield _EXPERTS, _BY_ROW
    elif method in ("awq", "gptq", "auto-round"):
        yield from _integer_rules(fields)
    elif method == "bitsandbytes":
        # An engine unpacks doubly quantised scales as it loads them.
        yield None, _BY_ROW if fields.get("load_in_8bit") else Scheme(4, 4, 64)
    elif method.startswith("modelopt") and "quant_algo" in fields:
        yield from _modelopt_rules(fields)
    elif "config_groups" in fields:
        yield from _compressed_tensors_rules(fields)
    elif method == "quark":
        for pattern, own in (fields.get("layer_quant_config") or {}).items():
            yield [pattern], _quark_scheme(own["weight"])
        yield None, _quark_scheme(fields["global_quant_config"]["weight"])
    else:
        raise UnknownQuantisationError(f"the method {method!r}")


def _positive(value: Any) -> int:
    if not isinstance(value, int) or not 0 < value <= _ROW:
        raise ValueError(value)
    return value


def _group(size: Any) -> int:
    return _ROW if size in (None, -1) else _positive(size)


def _integer_rules(fields: dict[str, Any]) -> Iterator[_Rule]:
    def scheme(own: dict[str, Any]) -> Scheme | None:
        own = fields | own
        bits = _positive(own.get("bits") or own["w_bit"])
        group = _group(own.get("group_size") or own.get("q_group_size"))
        return Scheme(bits, 2 + bits / 8, group) if bits < 16 else None

    dynamic = [
        ("re:" + re.sub("^[-+]:", "", pattern), None if pattern.startswith("-:") else scheme(own))
        for pattern, own in (fields.get("dynamic") or {}).items()
    ]
    for shared, alike in groupby(dynamic, key=lambda rule: rule[1]):
        yield [pattern for pattern, _ in alike], shared
    listed = (fields.get("extra_config") or {}).items()
    yield from _grouped({name: scheme(own) for name, own in listed})
    if fields.get("lm_head"):
        yield ["lm_head"], scheme({})
    chosen = fields.get("modules_in_block_to_quantize") or []
    names = [name for own in chosen for name in ([own] if isinstance(own, str) else own)]
    yield names or None, scheme({})


def _grouped(schemes: dict[str, Scheme | None]) -> Iterator[_Rule]:
    modules: dict[Scheme | None, list[str]] = {}
    for name, scheme in schemes.items():
        modules.setdefault(scheme, []).append(name)
    return ((names, scheme) for scheme, names in modules.items())


def _modelopt_rules(fields: dict[str, Any]) -> Iterator[_Rule]:
    def scheme(own: dict[str, Any]) -> Scheme:
        if (name := own["quant_algo"]) not in _MODELOPT:
            raise UnknownQuantisationError(f"the algorithm {str(name)[:40]!r}")
        return _MODELOPT[name]

    if layers := fields.get("quantized_layers"):
        yield from _grouped({name: scheme(own) for name, own in layers.items()})
    elif fields["quant_algo"] is not None:  # Otherwise only the KV cache is quantised.
        yield None, scheme(fields)


def _compressed_tensors_rules(fields: dict[str, Any]) -> Iterator[_Rule]:
    groups = [
        (group["targets"], _compressed_scheme(group["weights"]) if group.get("weights") else None)
        for group in (fields["config_groups"] or {}).values()
    ]
    yield from groups
    # A name or a pattern outranks a class.
    yield from ((None, scheme) for targets, scheme in groups if "Linear" in targets)


def _compressed_scheme(weights: dict[str, Any]) -> Scheme:
    bits, strategy = _positive(weights["num_bits"]), weights.get("strategy")
    if strategy == "block":
        rows, columns = map(_positive, weights["block_structure"])
        return Scheme(bits, 2, columns, rows)
    group = _group(weights.get("group_size"))
    if weights.get("type") == "float" and group != _ROW:
        return Scheme(bits, 1, group)
    zero_point = 0 if weights.get("symmetric", True) else bits / 8
    return Scheme(bits, 0 if strategy == "tensor" else 2 + zero_point, group)


def _quark_scheme(weight: dict[str, Any]) -> Scheme:
    if not (found := re.match(r"(fp|u?int)([468])", weight["dtype"])):
        raise ValueError(weight["dtype"])
    group = _group(weight.get("group_size"))
    return Scheme(int(found[2]), 1 if found[1] == "fp" else 2.5, group)
