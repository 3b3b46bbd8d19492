"""Each variant's logits for one row, in float64 NumPy, from its definition and its stored weights."""

import numpy as np


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def causal_attention(q, k, v):
    """[T, H, D] each."""
    logits = np.einsum("thd,shd->hts", q, k) / np.sqrt(q.shape[-1])
    return np.einsum("hts,shd->thd", softmax(np.where(np.tri(len(q)), logits, -np.inf)), v)


def rms_norm(config, x, scale):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * scale


def rotate(config, x):
    half = x.shape[-1] // 2
    angles = np.arange(len(x))[:, None, None] / config.rope_theta ** (np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def gpt2(config, weights, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.norm_eps)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for h in (f"h.{layer}" for layer in range(config.num_hidden_layers)):
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(len(x), 3, config.num_heads, -1)
        x = x + linear(causal_attention(*qkv.swapaxes(0, 1)).reshape(x.shape), f"{h}.attn.c_proj")
        y = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight" if config.tie_word_embeddings else "lm_head.weight"].T


def moe(config, weights, tokens):
    def norm(x, name):
        return rms_norm(config, x, weights[f"{name}.scale"])

    def experts(x, name):
        logits = x @ weights[f"{name}.router.kernel"]
        chosen = np.argsort(-logits)[: config.top_k]
        gate, value = np.einsum("f,efph->peh", x, weights[f"{name}.up.kernel"][chosen])
        hidden = gate / (1 + np.exp(-gate)) * value
        return np.einsum(
            "e,eh,ehf->f", softmax(logits[chosen]), hidden, weights[f"{name}.down.kernel"][chosen]
        )

    x = weights["token_embedding"][tokens]
    for block in (f"blocks.{layer}" for layer in range(config.num_hidden_layers)):
        y = norm(x, f"{block}.mixer_norm")
        q, k, v = (
            np.einsum("tf,fhd->thd", y, weights[f"{block}.mixer.attention.{name}.kernel"])
            for name in ("query", "key", "value")
        )
        k, v = (np.repeat(a, config.num_heads // config.num_kv_heads, axis=1) for a in (k, v))
        y = causal_attention(rotate(config, q), rotate(config, k), v)
        x = x + np.einsum("thd,hdf->tf", y, weights[f"{block}.mixer.attention.out.kernel"])
        y = norm(x, f"{block}.feed_forward_norm")
        x = x + np.stack([experts(row, f"{block}.feed_forward.experts") for row in y])
    table = weights["token_embedding" if config.tie_word_embeddings else "output_embedding"]
    return norm(x, "final_norm") @ table.T


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def llama(config, weights, tokens):
    def norm(x, name):
        return rms_norm(config, x, weights[f"{name}.weight"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    x = weights["model.embed_tokens.weight"][tokens]
    for block in (f"model.layers.{layer}" for layer in range(config.num_hidden_layers)):
        y = norm(x, f"{block}.input_layernorm")
        q = linear(y, f"{block}.self_attn.q_proj").reshape(len(x), config.num_heads, -1)
        k, v = (
            linear(y, f"{block}.self_attn.{n}_proj").reshape(len(x), config.num_kv_heads, -1) for n in "kv"
        )
        k, v = (np.repeat(a, config.num_heads // config.num_kv_heads, axis=1) for a in (k, v))
        y = causal_attention(rotate(config, q), rotate(config, k), v)
        x = x + linear(y.reshape(len(x), -1), f"{block}.self_attn.o_proj")
        y = norm(x, f"{block}.post_attention_layernorm")
        hidden = silu(linear(y, f"{block}.mlp.gate_proj")) * linear(y, f"{block}.mlp.up_proj")
        x = x + linear(hidden, f"{block}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config.tie_word_embeddings else "lm_head")


def squared_norm(x):
    return (x**2).sum(-1, keepdims=True)


def projected_logits(config, w, x, k, v):
    return (x @ w["decay_down.kernel"] @ w["decay_up.kernel"]).reshape(k.shape), x @ w["beta.kernel"]


def surprise_logits(config, w, x, k, v):
    decay, beta = np.empty(k.shape), np.empty(k.shape[:2])
    for t, h in np.ndindex(*beta.shape):
        error = k[t, h] @ w["proxy.kernel"] - v[t, h]
        error_norm, key_norm = (np.sqrt(a @ a + config.surprise_stat_eps) for a in (error, k[t, h]))
        logits = np.sort(x[t] @ w["uncertainty.kernel"])
        hidden = [
            np.log1p(error_norm),
            -softmax(logits) @ np.log(softmax(logits)),
            *[sigmoid(logits[-1] - logits[-2])] * config.surprise_include_margin,
            np.log1p(key_norm),
            t / (config.max_position_embeddings - 1),
            *w["head_features"][h],
        ]
        for name in ("gate_in", "gate_hidden"):
            hidden = silu(hidden @ w[f"{name}.kernel"] + w[f"{name}.bias"])
        beta[t, h], amplitude = hidden @ w["gate_out.kernel"] + w["gate_out.bias"]
        decay[t, h] = amplitude / config.surprise_gate_logit_normalizer * k[t, h] / key_norm
    return decay, beta


def delta_attention(config, w, x, gate_logits, unit_keys, divide_beta):
    qkv = np.stack([x @ w[f"{name}.kernel"] for name in ("query", "key", "value")], 1)
    qkv = qkv.reshape(len(x), 3, config.num_heads, -1)
    if size := config.conv_size:
        padded = np.concatenate([np.zeros((size - 1, *qkv.shape[1:])), qkv])
        qkv = np.stack([(padded[t : t + size] * w["conv_kernel"]).sum(0) for t in range(len(x))])
    q, k, v = silu(qkv).swapaxes(0, 1)
    decay, beta = gate_logits(config, w, x, k, v)
    g = -np.exp(w["a_log"])[:, None] * np.logaddexp(0, decay + w["dt_bias"])
    beta = sigmoid(beta) * (1 + config.allow_neg_eigval)
    if unit_keys:
        q, k = (a / np.sqrt(squared_norm(a) + 1e-6) for a in (q, k))
    if divide_beta:
        beta = beta / np.maximum(squared_norm(k)[..., 0], config.beta_norm_eps)

    dim, out = k.shape[-1], np.empty(v.shape)
    for h in range(config.num_heads):
        state = np.zeros((dim, dim))
        for t in range(len(x)):
            step = beta[t, h] * k[t, h]
            state = (np.eye(dim) - np.outer(step, k[t, h])) @ np.diag(np.exp(g[t, h])) @ state
            state += np.outer(step, v[t, h])
            out[t, h] = q[t, h] @ state / np.sqrt(dim)
    gate = sigmoid(x @ w["out_gate_down.kernel"] @ w["out_gate_up.kernel"] + w["out_gate_up.bias"])
    return (rms_norm(config, out, w["out_norm.scale"]).reshape(x.shape) * gate) @ w["out.kernel"]


def delta_model(config, weights, tokens, *choices):
    def within(prefix):
        return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}

    x = weights["token_embedding"][tokens]
    for layer in range(config.num_hidden_layers):
        w = within(f"blocks.{layer}.")
        y = rms_norm(config, x, w["mixer_norm.scale"])
        if str(layer) in config.attention_layers.split(","):
            q, k, v = (
                np.einsum("tf,fhd->thd", y, w[f"mixer.attention.{name}.kernel"])
                for name in ("query", "key", "value")
            )
            if config.rope_theta:
                q, k = rotate(config, q), rotate(config, k)
            x = x + np.einsum("thd,hdf->tf", causal_attention(q, k, v), w["mixer.attention.out.kernel"])
        else:
            x = x + delta_attention(config, within(f"blocks.{layer}.mixer.kda."), y, *choices)
        y = rms_norm(config, x, w["feed_forward_norm.scale"])
        hidden = silu(y @ w["feed_forward.gate.kernel"]) * (y @ w["feed_forward.up.kernel"])
        x = x + hidden @ w["feed_forward.down.kernel"]
    table = weights["token_embedding" if config.tie_word_embeddings else "output_embedding"]
    return rms_norm(config, x, weights["final_norm.scale"]) @ table.T


def kda(config, weights, tokens):
    return delta_model(config, weights, tokens, projected_logits, True, False)


def nkda(config, weights, tokens):
    return delta_model(config, weights, tokens, projected_logits, config.use_qk_l2norm, True)


def skda(config, weights, tokens):
    return delta_model(config, weights, tokens, surprise_logits, config.use_qk_l2norm, False)


def snkda(config, weights, tokens):
    return delta_model(config, weights, tokens, surprise_logits, config.use_qk_l2norm, config.use_beta_norm)
