"""Between the tensors of the hub's Llama-like models and the weights of a `RotaryConfig`'s model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

# A type's name for the expert layer, and for an expert's gate, up and down matrices.
_EXPERTS = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    """The hub stores our [*inputs, *outputs] as [outputs, inputs], with the axes of each merged."""

    hub: str
    ours: str
    outputs: Shape
    inputs: Shape = ()
    # The hub has a tensor for each expert. Such a tensor is `weight[index]`, of a weight of shape `whole`.
    index: Any = ...
    whole: Shape = ()

    def hub_shape(self) -> Shape:
        if self.inputs:
            return math.prod(self.outputs), math.prod(self.inputs)
        return (math.prod(self.outputs),) if self.hub.endswith("bias") else self.outputs


def to_hub(config: Any, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    stored = {}
    for tensor in _tensors(config):
        x, shape = weights[tensor.ours][tensor.index], tensor.hub_shape()
        stored[tensor.hub] = x.reshape(shape[::-1]).T if tensor.inputs else x.reshape(shape)
    return stored


def from_hub(config: Any, stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Empties `stored` as it goes, so that the experts are not held twice."""
    weights: dict[str, np.ndarray] = {}
    for tensor in _tensors(config):
        x = stored.pop(tensor.hub, None)
        if x is None or x.shape != tensor.hub_shape():
            found = "is missing" if x is None else f"has shape {x.shape}"
            raise ValueError(f"{tensor.hub} {found}; the config expects {tensor.hub_shape()}.")
        x = (x.T if tensor.inputs else x).reshape(tensor.inputs + tensor.outputs)
        if not tensor.whole:
            weights[tensor.ours] = x
            continue
        if tensor.ours not in weights:
            weights[tensor.ours] = np.empty(tensor.whole, x.dtype)
        weights[tensor.ours][tensor.index] = x
    return weights | stored  # Whatever is left, the caller refuses.


def _tensors(config: Any) -> Iterator[Tensor]:
    width = (config.hidden_size,)
    yield Tensor("model.embed_tokens.weight", "token_embedding", (config.vocab_size, *width))
    if not config.tie_word_embeddings:
        yield Tensor("lm_head.weight", "output_embedding", (config.vocab_size, *width))
    yield Tensor("model.norm.weight", "final_norm.scale", width)
    feed_forward = _experts if config.hub_type in _EXPERTS else _mlp
    for layer in range(config.num_hidden_layers):
        for part in (_norms, _attention, feed_forward):
            for x in part(config):
                yield x._replace(hub=f"model.layers.{layer}.{x.hub}", ours=f"blocks.{layer}.{x.ours}")


def _linear(hub: str, ours: str, inputs: Shape, outputs: Shape, bias: bool) -> Iterator[Tensor]:
    yield Tensor(f"{hub}.weight", f"{ours}.kernel", outputs, inputs)
    if bias:
        yield Tensor(f"{hub}.bias", f"{ours}.bias", outputs)


def _norms(config: Any) -> Iterator[Tensor]:
    yield Tensor("input_layernorm.weight", "mixer_norm.scale", (config.hidden_size,))
    yield Tensor("post_attention_layernorm.weight", "feed_forward_norm.scale", (config.hidden_size,))
    if config.qk_norm:
        yield Tensor("self_attn.q_norm.weight", "mixer.attention.query_ln.scale", (config._head_dim(),))
        yield Tensor("self_attn.k_norm.weight", "mixer.attention.key_ln.scale", (config._head_dim(),))


def _attention(config: Any) -> Iterator[Tensor]:
    width = (config.hidden_size,)
    heads, kv_heads = (config.num_heads, config._head_dim()), (config.num_kv_heads, config._head_dim())
    yield from _linear("self_attn.q_proj", "mixer.attention.query", width, heads, config.qkv_bias)
    yield from _linear("self_attn.k_proj", "mixer.attention.key", width, kv_heads, config.qkv_bias)
    yield from _linear("self_attn.v_proj", "mixer.attention.value", width, kv_heads, config.qkv_bias)
    yield from _linear("self_attn.o_proj", "mixer.attention.out", heads, width, config.out_bias)


def _mlp(config: Any) -> Iterator[Tensor]:
    width, inner = (config.hidden_size,), (config.intermediate_size,)
    yield from _linear("mlp.gate_proj", "feed_forward.gate", width, inner, config.mlp_bias)
    yield from _linear("mlp.up_proj", "feed_forward.up", width, inner, config.mlp_bias)
    yield from _linear("mlp.down_proj", "feed_forward.down", inner, width, config.mlp_bias)


def _experts(config: Any) -> Iterator[Tensor]:
    layer, gate, up, down = _EXPERTS[config.hub_type]
    count, width, inner = config.num_experts, (config.hidden_size,), (config.expert_hidden_size,)
    yield from _linear(f"{layer}.gate", "feed_forward.experts.router", width, (count,), bias=False)
    for expert in range(count):
        for hub, ours, outputs, inputs, index, whole in [
            (gate, "up", inner, width, np.s_[expert, :, 0], (count, *width, 2, *inner)),
            (up, "up", inner, width, np.s_[expert, :, 1], (count, *width, 2, *inner)),
            (down, "down", width, inner, np.s_[expert], (count, *inner, *width)),
        ]:
            names = f"{layer}.experts.{expert}.{hub}.weight", f"feed_forward.experts.{ours}.kernel"
            yield Tensor(*names, outputs, inputs, index, whole)
