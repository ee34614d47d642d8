"""The share of a checkpoint that one rank holds, by layer and operator."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

from gpuprobe.engines.tensor_names import UNASSIGNED, UNUSED, mixer_of, places_of
from gpuprobe.model.weights import Experts, LayerWeights, Mixer, Weight, Weights
from gpuprobe.readers.checkpoint import Checkpoint
from gpuprobe.readers.checkpoint.caches import kv_bytes_per_token, kv_notes, state_bytes
from gpuprobe.readers.checkpoint.quantisation import Quantisation, UnknownQuantisationError
from gpuprobe.readers.checkpoint.serving import Serving, width_of
from gpuprobe.readers.checkpoint.tensor import Tensor
from gpuprobe.util.errors import InputError

_MOST_UNASSIGNED = 0.05  # of the layers' bytes without their experts, in a known architecture
_COPIED = ("norm", "router", "rope", "qkv_a_proj", "indexer")
# An engine cuts these by column, so every rank has the whole bias.
_WHOLE = re.compile(r"shared_expert_gate|(?:o_proj|out_proj|dense|down_proj|fc2)[._]bias$")
_OF_KV = re.compile(r"\.(?:[kv]_proj|w[kv])\.")
_OF_Q = re.compile(r"\.(?:q_proj|wq)\.")

_Operators = dict[str, list[Tensor]]


class Shares:
    def __init__(self, checkpoint: Checkpoint, serving: Serving) -> None:
        self._checkpoint, self._config, self._serving = checkpoint, checkpoint.config, serving
        self._notes = [*checkpoint.notes, *serving.notes]
        self._kv_notes: list[str] = []
        self._layers: dict[int, _Operators] = defaultdict(lambda: defaultdict(list))
        self._outside: _Operators = defaultdict(list)
        tensors = self._as_served()
        places = places_of(tensor.name for tensor in tensors)
        for tensor in tensors:
            layer, operator = places[tensor.name]
            if layer is None:
                self._outside[operator].append(tensor)
            elif layer >= (self._config.num_hidden_layers or math.inf):  # It drafts tokens.
                self._outside[UNUSED].append(tensor)
            else:
                self._layers[layer][operator].append(tensor)
        if "lm_head" not in self._outside and self._config.tie_word_embeddings:
            self._tie_lm_head()
        self._is_known = self._has_known_layers()
        if self._is_known:
            self._check_division()
            self._kv_notes = kv_notes(self._config, serving)
        else:
            name = self._config.architecture or "this model"
            self._notes.append(f"The layers of {name} are not known, so only totals are given.")
            self._leave_out_idle_experts()
        self._unused = sum(tensor.bytes for tensor in self._outside.pop(UNUSED, ()))

    def _tie_lm_head(self) -> None:
        """Other tables hold positions, or an input for each layer."""
        width, tables = self._config.hidden_size, self._outside.get("embedding")
        if tables:
            words = max(tables, key=lambda table: (table.shape[-1:] == (width,), table.bytes))
            module = words.name.rpartition(".")[0] + "."
            self._outside["lm_head"] = [one for one in tables if one.name.startswith(module)]

    def _leave_out_idle_experts(self) -> None:
        """A total counts as read in every step, so it must not hold more than one token's."""
        config = self._config
        used = config.num_experts_per_tok / config.num_experts if config.num_experts else 0
        layers = self._layers.values()
        is_named = any("experts" in own for own in layers)
        name = UNASSIGNED if config.num_experts > 1 and not is_named else "experts"
        sparse = [own for own in layers if name in own]
        for own in sparse:
            size = sum(one.bytes for one in own[name])
            read = round(size * min(used, 1))
            own[name] = [Tensor(name, (), read, None, False)]
            self._outside[UNUSED].append(Tensor(name, (), size - read, None, False))
        if sparse:
            self._notes.append(
                "The totals count only the experts of one token, and a batch reads more."
                if used
                else "The totals leave out the experts, since how many a token uses is not known."
            )

    def _as_served(self) -> list[Tensor]:
        tensors, width = self._checkpoint.tensors, self._serving.width
        largest = max(tensors, key=lambda tensor: tensor.bytes)
        is_wide = largest.is_plain and largest.bytes == 4 * (largest.parameters or 0)
        if width is None and (is_wide or width_of(self._config.dtype) == 4):
            self._notes.append("The model is stored in float32, and taken to be served in 16 bits.")
        tensors = [
            one._replace(bytes=(one.parameters or 0) * (width or 2)) if one.is_plain else one
            for one in tensors
        ]
        method = self._serving.settings.get("quantization")
        is_packed = any(not one.is_plain and one.parameters != 0 for one in tensors)
        is_denied = "quantization" in self._serving.settings and method is None
        if is_denied and is_packed and self._config.quantization_config:
            cause = "it is quantised, and by the run's settings the served model was not"
            raise InputError(self._checkpoint.path, cause, "give the model that was served")
        if not method or method == "gguf" or is_packed or self._config.quantization_config:
            return tensors
        try:
            quantisation = Quantisation({"quant_method": method})
        except UnknownQuantisationError as error:
            raise InputError(
                self._checkpoint.path,
                f"it is not quantised, and the run's settings give {str(method)[:40]!r}",
                "give the quantised model that was served, or leave out --model",
            ) from error
        self._notes.append(f"The engine is taken to have quantised the weights to {method}.")
        return list(map(quantisation.applied_to, tensors))

    def _has_known_layers(self) -> bool:
        config, layers = self._config, self._layers
        sizes = [
            (operator, tensor.bytes)
            for own in layers.values()
            for operator, tensors in own.items()
            for tensor in tensors
            if operator != "experts"
        ]
        unassigned = sum(size for operator, size in sizes if operator == UNASSIGNED)
        has_experts = any("experts" in own for own in layers.values())
        if has_experts and not 0 < config.num_experts_per_tok <= config.num_experts:
            return False
        is_named = unassigned <= _MOST_UNASSIGNED * sum(size for _, size in sizes)
        if is_named and layers and len(layers) < config.num_hidden_layers:
            cause = (
                f"its weights have {len(layers)} layers, and its config gives "
                f"{config.num_hidden_layers}"
            )
            raise InputError(self._checkpoint.path, cause, "download the model again")
        return is_named and bool(layers) and len(layers) == max(layers) + 1

    def _check_division(self) -> None:
        heads, parts = self._config.num_attention_heads, self._serving.sharding.attention
        if heads % parts:
            cause = f"its {heads} attention heads cannot be divided among {parts} ranks"
        elif len(self._layers) < self._serving.stages:
            cause = f"its {len(self._layers)} layers cannot fill {self._serving.stages} stages"
        else:
            return
        remedy = "give the model that ran, or the run's sizes with --tp and --pp"
        raise InputError(self._checkpoint.path, cause, remedy)

    def of_stage(self, stage: int) -> Weights:
        stages = self._serving.stages
        is_held = {"embedding": stage == 0}
        outside = {
            operator: self._weight(operator, tensors)
            for operator, tensors in self._outside.items()
            if is_held.get(operator, stage == stages - 1)
        }
        layers = []
        if self._is_known:
            layers = list(map(self._layer, self._serving.layers_of(stage, len(self._layers))))
        else:
            kept = {name: outside.pop(name) for name in ("embedding", "lm_head") if name in outside}
            inside = [self._weight(*one) for own in self._layers.values() for one in own.items()]
            rest = [*outside.values(), _divided(_sum(inside), stages)]
            outside = kept | {UNASSIGNED: _sum(rest)}
        source, name = self._checkpoint.source, self._config.architecture
        heads = self._config.num_attention_heads or None, self._config.kv_heads or None
        ranks, notes = self._serving.sharding.attention, (list(self._notes), self._kv_notes)
        widths = self._config.hidden_size or None, self._config.vocab_size or None
        return Weights(source, name, layers, outside, self._unused, *notes, *heads, ranks, *widths)

    def _layer(self, index: int) -> LayerWeights:
        config, serving, own = self._config, self._serving, self._layers[index]
        mixer = cast(Mixer | None, mixer_of(own))
        layer = LayerWeights(index, mixer, {name: self._weight(name, own[name]) for name in own})
        if mixer == "linear":
            layer.state_bytes = state_bytes(config, serving)
        elif mixer:
            projected = _sum(Weight(one.bytes, one.parameters) for one in own.get("qkv_proj", ()))
            layer.kv_bytes_per_token = kv_bytes_per_token(config, serving, mixer, projected)
            layer.window = config.window(index)
        if "experts" in own:
            held = math.ceil(config.num_experts / serving.sharding.expert_groups)
            layer.experts = Experts(config.num_experts, held, config.num_experts_per_tok)
        return layer

    def _weight(self, operator: str, tensors: list[Tensor]) -> Weight:
        return _sum(
            _divided(Weight(one.bytes, one.parameters), self._parts(operator, one.name))
            for one in tensors
        )

    def _parts(self, operator: str, name: str) -> float:
        """Into how many the tensor is cut."""
        config, sharding = self._config, self._serving.sharding
        if operator == "experts":
            groups = sharding.expert_groups
            return groups if _WHOLE.search(name) else sharding.experts
        if operator in _COPIED or _WHOLE.search(name):
            return 1
        if operator == "qkv_proj" and config.kv_rows and not _OF_Q.search(name):
            # KV heads are copied when there are fewer of them than ranks.
            kv_parts = min(sharding.attention, config.kv_heads)
            if _OF_KV.search(name):
                return kv_parts
            held = config.q_rows / sharding.attention + config.kv_rows / kv_parts
            return (config.q_rows + config.kv_rows) / held
        words, multiple = config.vocab_size, self._serving.traits.vocabulary_multiple
        unpadded = words / (math.ceil(words / multiple) * multiple) if words else 1
        parts: dict[str, float] = {
            **dict.fromkeys(("gate_up_proj", "down_proj", UNASSIGNED), sharding.mlp),
            "shared_experts": sharding.shared_experts,
            "embedding": sharding.embedding * unpadded,
            "lm_head": sharding.lm_head * unpadded,
        }
        return parts.get(operator, sharding.attention)


def _divided(weight: Weight, parts: float) -> Weight:
    return Weight(
        round(weight.bytes / parts), weight.parameters and round(weight.parameters / parts)
    )


def _sum(weights: Iterable[Weight]) -> Weight:
    total = Weight(0, 0)
    for one in weights:
        total.bytes += one.bytes
        if total.parameters is not None:
            total.parameters = None if one.parameters is None else total.parameters + one.parameters
    return total
