"""Between the `config.json` of the hub's Llama-like models and the fields of a `RotaryConfig`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# Our fields, and the hub's name for each. The hub's libraries ignore "dropout".
_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_position_embeddings": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "dropout": "dropout",
    "tie_word_embeddings": "tie_word_embeddings",
    "initializer_range": "initializer_range",
}
_MLP = {"intermediate_size": "intermediate_size"}
_ROUTER = {"top_k": "num_experts_per_tok", "balance_loss_weight": "router_aux_loss_coef"}
_BIASES = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
_LLAMA3_ROPE = {
    "rope_factor": "factor",
    "rope_original_length": "original_max_position_embeddings",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
}
# What the hub assumes of a missing field. One that is neither here nor in its type's defaults is required.
_DEFAULTS = {
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "dropout": 0.0,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
    "router_aux_loss_coef": 0.001,
    "norm_topk_prob": False,
}
# Options that change the function, each with the one value implemented here. Null counts as that value.
_CONSTANTS = {
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "is_causal": True,
    "quantization_config": None,
    "router_jitter_noise": 0.0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
# Our fields that some types lack, and their value in such a type.
_OPTIONAL = {
    "qk_norm": False,
    "qkv_bias": False,
    "out_bias": False,
    "mlp_bias": False,
    "normalize_expert_weights": True,
}


@dataclasses.dataclass(frozen=True)
class HubType:
    variant: str
    architecture: str
    fields: Mapping[str, str]  # Beside _FIELDS.
    window_fields: tuple[str, ...] = ()
    always: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # Our fields that the type implies.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)


_WINDOWS_BY_LAYER = ("sliding_window", "use_sliding_window", "layer_types")
TYPES = {
    "llama": HubType(
        "llama",
        "LlamaForCausalLM",
        _MLP | _BIASES | {"mlp_bias": "mlp_bias"},
        defaults={"num_key_value_heads": None, "sliding_window": None},
    ),
    "mistral": HubType("llama", "MistralForCausalLM", _MLP, ("sliding_window",)),
    "qwen2": HubType("llama", "Qwen2ForCausalLM", _MLP, _WINDOWS_BY_LAYER, always={"qkv_bias": True}),
    "qwen3": HubType(
        "llama",
        "Qwen3ForCausalLM",
        _MLP | _BIASES,
        _WINDOWS_BY_LAYER,
        always={"qk_norm": True},
        defaults={"head_dim": 128},
    ),
    "mixtral": HubType(
        "moe",
        "MixtralForCausalLM",
        _ROUTER | {"num_experts": "num_local_experts", "expert_hidden_size": "intermediate_size"},
        ("sliding_window",),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    ),
    "qwen3_moe": HubType(
        "moe",
        "Qwen3MoeForCausalLM",
        _ROUTER
        | _BIASES
        | {
            "num_experts": "num_experts",
            "expert_hidden_size": "moe_intermediate_size",
            "normalize_expert_weights": "norm_topk_prob",
        },
        ("sliding_window", "use_sliding_window"),
        always={"qk_norm": True},
    ),
}


def types_of(variant: str) -> list[str]:
    return [name for name, kind in TYPES.items() if kind.variant == variant]


def read(model_type: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Our fields, from the hub's. The config checks their values."""
    kind = TYPES[model_type]
    hub = {**_DEFAULTS, **kind.defaults, **stored}
    if "num_local_experts" in hub:  # transformers 5 writes this name for qwen3_moe too.
        hub["num_experts"] = hub["num_local_experts"]
    for name, supported in _CONSTANTS.items():
        if hub.get(name) not in (None, supported):
            raise ValueError(f"{name} is {hub[name]!r}; expected {supported!r}.")

    fields = _renamed({**_FIELDS, **kind.fields}, hub)
    if fields["num_kv_heads"] is None:
        fields["num_kv_heads"] = fields["num_heads"]
    if fields["head_dim"] is None:
        fields["head_dim"] = 0
    token_ids = json.dumps({name: hub[name] for name in TOKEN_IDS if name in hub})
    fields |= {"hub_type": model_type, "hub_token_ids": token_ids}
    return {**fields, **kind.always, **_read_rope(hub), **_read_windows(kind, hub)}


def write(model_type: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The hub's fields, from ours, in a form that transformers 4 and 5 both read."""
    kind = TYPES[model_type]
    hub: dict[str, Any] = {"model_type": model_type, "architectures": [kind.architecture]}
    hub["hidden_act"] = _CONSTANTS["hidden_act"]
    hub |= {theirs: fields[ours] for ours, theirs in {**_FIELDS, **kind.fields}.items()}
    if not fields["head_dim"]:
        del hub["head_dim"]
        if "head_dim" in kind.defaults:
            hub["head_dim"] = fields["hidden_size"] // fields["num_heads"]
    hub["rope_theta"] = fields["rope_theta"]
    if fields["rope_factor"] != 1:
        hub["rope_scaling"] = {"rope_type": "llama3"} | {y: fields[x] for x, y in _LLAMA3_ROPE.items()}

    window, full = fields["sliding_window"], fields["full_attention_layers"].replace(" ", "").split(",")
    windows = {
        "sliding_window": window or None,
        "use_sliding_window": bool(window),
        "layer_types": [
            "sliding_attention" if window and str(layer) not in full else "full_attention"
            for layer in range(fields["num_hidden_layers"])
        ],
    }
    return hub | {name: windows[name] for name in kind.window_fields} | json.loads(fields["hub_token_ids"])


def can_express(model_type: str, fields: Mapping[str, Any]) -> bool:
    """Whether the model would come back the same if it were saved as this type."""
    back = _OPTIONAL | read(model_type, write(model_type, fields))
    if any(back[name] != fields[name] for name in _OPTIONAL if name in fields):
        return False
    # transformers refuses a Llama whose heads do not divide its width, whatever head_dim is.
    if model_type == "llama" and fields["hidden_size"] % fields["num_heads"]:
        return False
    needed = "sliding_window" if fields["full_attention_layers"] == "none" else "layer_types"
    return not fields["sliding_window"] or needed in TYPES[model_type].window_fields


def _renamed(names: Mapping[str, str], hub: Mapping[str, Any], within: str = "") -> dict[str, Any]:
    for theirs in names.values():
        if theirs not in hub:
            raise ValueError(f"{within}{theirs} is missing.")
    return {ours: hub[theirs] for ours, theirs in names.items()}


def _read_rope(hub: Mapping[str, Any]) -> dict[str, Any]:
    name = (
        "rope_scaling" if hub.get("rope_scaling") else "rope_parameters"
    )  # Before and since transformers 5.
    rope = hub.get(name) or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", *_LLAMA3_ROPE.values()}
    if kind not in ("default", "llama3") or rope.keys() - known or rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"{name} is {rope!r}; expected the rope_type 'default' or 'llama3', on whole heads.")
    scaling = _renamed(_LLAMA3_ROPE, rope, f"{name}.") if kind == "llama3" else {}
    return {"rope_theta": rope.get("rope_theta", hub["rope_theta"]), **scaling}


def _read_windows(kind: HubType, hub: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("sliding_window", "layer_types"):
        if name not in kind.window_fields and hub.get(name) is not None:
            raise ValueError(f"{name} is {hub[name]!r}; expected None in a {kind.architecture}.")
    switched_off = "use_sliding_window" in kind.window_fields and not hub["use_sliding_window"]
    window = 0 if switched_off or hub["sliding_window"] is None else hub["sliding_window"]

    count, types = hub["num_hidden_layers"], hub.get("layer_types")
    allowed = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    full: list[int] = []
    if types is not None:
        if not isinstance(types, list) or len(types) != count or any(x not in allowed for x in types):
            raise ValueError(f"layer_types is {types!r}; expected {count} of {' or '.join(allowed)}.")
        full = [layer for layer, name in enumerate(types) if name == "full_attention"]
    elif window and "layer_types" in kind.window_fields:
        first = hub["max_window_layers"]
        if type(first) is not int or not 0 <= first < 10_000:
            raise ValueError(f"max_window_layers is {first!r}; expected an integer from 0 to 9999.")
        full = list(range(min(first, count) if type(count) is int else 0))
    layers = ",".join(map(str, full)) if window and full else "none"
    return {"sliding_window": window, "full_attention_layers": layers}
