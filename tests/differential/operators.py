"""Random cases for each operator. To add one, write its two functions and list them in `OPERATORS`.

`draw(seed)` gives a case: something small that prints well. Seeds 0 and 1 give quick ones, which CI runs.
`prepare(case, implementation)` gives a `Trial`, with NaN in every entry that must reach no result.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import attention_cases
import cross_entropy_reference
import grouped_reference
import jax
import jax.numpy as jnp
import kda_reference
import norm_reference
import numpy as np
import paged_cases
import paged_reference
import quantize_cases
from element_bounds import Expected

import jax_flashattn as jfa


class Trial(NamedTuple):
    inputs: dict  # The NumPy arrays among these are traced, and all else is static.
    function: Callable  # From the inputs to the results and gradients by name.
    expected: dict  # An `Expected` for each of those.


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def between(rng, low, high):
    return int(rng.integers(low, high + 1))


def near_multiple(rng, units, most):
    """A size at the edge of a tile, or one off it."""
    unit = pick(rng, *units)
    return unit * between(rng, 1, most // unit) + between(rng, -1, 1)


def some_of(rng, *groups, chance):
    """At most one name from each group."""
    return [pick(rng, *group.split()) for group in groups if rng.random() < chance]


def draw_attention(seed):
    rng, case = np.random.default_rng([seed, 1]), attention_cases.random_case(seed)
    # Most features take the general kernel, so half the cases keep only a few.
    chance = pick(rng, 0.3, 1)
    features = [name for name in case.features.split("+") if name and rng.random() < chance]

    def heads(rows, key_heads, group):
        return {"batch": (rows,), "heads": key_heads * group, "key_heads": key_heads}

    edge = functools.partial(near_multiple, rng, (48, 64, 80, 96, 128, 192))
    narrow = {"d": pick(rng, 8, 72, 136), "e": 8}  # One for each kernel, and quick for the reference.
    forms = [
        {
            "t": between(rng, 1, 70),
            "s": between(rng, 1, 70),
            "d": between(rng, 1, 256),
            "e": between(rng, 1, 256),
        },
        {"t": edge(200), "s": edge(200)},
        {},
        # Decoding.
        {
            "t": between(rng, 1, 8),
            "s": between(rng, 8, 5000),
            **heads(between(rng, 1, 3), 2, between(rng, 1, 9)),
        },
        # Rows so long that Hopper's backward pass is one kernel.
        {"t": between(rng, 9, 400), "s": between(rng, 1281, 2200), **heads(2, 1, between(rng, 1, 3))},
        {"t": (length := edge(800)), "s": length, **heads(2, between(rng, 1, 2), between(rng, 1, 2))},
        # More tiles than an H100 has SMs.
        {"t": edge(200), "s": edge(200), **heads(between(rng, 12, 20), 6, between(rng, 1, 2)), **narrow},
        # Enough long rows for the taller forward tiles, and for the backward pass to clear its own sums.
        {"t": between(rng, 129, 140), "s": between(rng, 1100, 1400), **heads(17, 4, 1), **narrow},
    ]
    case = dataclasses.replace(case, **forms[seed % len(forms)])
    if case.t <= case.s and rng.random() < 0.3:
        features.append("cache")
    elif rng.random() < 0.3:
        features += some_of(rng, "causal bottom_right", "wild_lengths key_lengths", chance=0.6)
    if not any("mask" in name for name in features) and len(case.batch) < 2:
        features += some_of(rng, "sparse_b1ts sparse_1hts compact_11ts traced_bhts padding_mask", chance=0.3)
    if not any(re.search("window|open_", name) for name in features):
        features += some_of(rng, "traced_window traced_width traced_shifted_window", chance=0.1)
    if not any(re.search("logits|padding_bias|row_bias", name) for name in features):
        features += some_of(rng, "relative_0 relative_5 relative_128 relative_700", chance=0.2)
    return dataclasses.replace(case, features="+".join(dict.fromkeys(features)))


def prepare_attention(case, implementation):
    inputs = attention_cases.make_inputs(case)
    function = functools.partial(attention_cases.differentiate, implementation=implementation)
    return Trial(inputs, function, attention_cases.expect(inputs))


def draw_grouped(seed):
    rng = np.random.default_rng(seed)
    edge = functools.partial(near_multiple, rng, (8, 64, 128, 192))
    forms = [  # G, M, K, N
        (between(rng, 1, 5), between(rng, 1, 60), between(rng, 1, 40), between(rng, 1, 40)),
        (between(rng, 1, 8), edge(400), edge(200), edge(300)),
        (between(rng, 1, 20), between(rng, 1, 1500), 8 * between(rng, 1, 80), 16 * between(rng, 1, 40)),
        (between(rng, 140, 1200), between(rng, 1, 4000), edge(192), between(rng, 1, 40)),  # Many groups.
        (
            between(rng, 1, 4),
            between(rng, 5000, 40000),
            between(rng, 1, 72),
            between(rng, 1, 48),
        ),  # Huge ones.
        (between(rng, 1, 4), between(rng, 1, 300), between(rng, 1000, 3000), edge(600)),  # Long sums.
        (between(rng, 30, 80), between(rng, 4000, 7000), edge(200), edge(400)),  # More tiles than SMs.
    ]
    groups, rows, k, n = forms[seed % len(forms)]
    activation = pick(rng, None, None, "relu", "gelu", "silu", "swiglu")
    extras = ("bias shared_bias float32_bias", "alpha shared_alpha", "c float32_c")
    extras = some_of(rng, *extras, chance=0.35)
    if {"c", "float32_c"} & set(extras):
        extras += some_of(rng, "beta beta shared_beta", chance=0.8)
    dtype = pick(rng, "bfloat16", "float16")
    return {
        "groups": groups,
        "other_groups": pick(rng, 0, 0, 0, between(rng, 1, groups)),  # Listed, but beyond `group_offset`.
        "rows": rows,
        "grouped_rows": pick(rng, rows, between(rng, 0, rows), between(rng, 0, 2 * rows)),
        "k": k,
        "n": n + n % 2 * (activation == "swiglu"),
        "dtype": dtype,
        "extras": " ".join(extras),
        "activation": activation,
        "transpose_rhs": pick(rng, False, True),
        "preferred_element_type": pick(rng, dtype, dtype, "float32"),
        "seed": seed,
    }


def prepare_grouped(case, implementation):
    case, rng = dict(case), np.random.default_rng([case["seed"], 1])
    others, groups = case.pop("other_groups"), case["groups"]
    shares = rng.dirichlet(np.full(groups + others, pick(rng, 0.1, 1, 100)))
    sizes = rng.multinomial(case.pop("grouped_rows"), shares)
    operands, cotangent, options = grouped_reference.random_case(sizes, **case)
    if others:
        operands["group_offset"] = np.asarray(between(rng, 0, others), np.int32)

    ranges = grouped_reference.row_ranges(sizes, case["rows"], groups, int(operands.get("group_offset", 0)))
    for x in (operands["lhs"], cotangent, *([operands["c"]] if "c" in operands else [])):
        x[: ranges[0].start] = x[ranges[-1].stop :] = np.nan
    for name, rank in (("rhs", 3), ("bias", 2), ("alpha", 1), ("beta", 1)):
        if name in operands and operands[name].ndim == rank:
            operands[name][[rows.start == rows.stop for rows in ranges]] = np.nan
    if np.ndim(operands.get("beta")) == 1:
        for g in np.flatnonzero(rng.random(groups) < 0.3):
            operands["beta"][g], operands["c"][ranges[g]] = 0, np.nan

    def function(inputs):
        cotangent = inputs.pop("cotangent")
        return grouped_reference.differentiate(inputs, cotangent, implementation=implementation, **options)

    expected = grouped_reference.expect(operands, cotangent, options)
    return Trial(operands | {"cotangent": cotangent}, function, expected)


def draw_multi(seed):
    rng = np.random.default_rng(seed)
    activation = pick(rng, None, None, "relu", "gelu", "silu", "swiglu", "geglu")
    halves = 2 if activation in grouped_reference.GATED else 1

    def side():
        if seed < 2:
            return between(rng, 1, 40)
        return pick(rng, between(rng, 1, 40), near_multiple(rng, [8, 64, 128], 400), between(rng, 1, 1200))

    return {
        "sizes": [(side(), halves * side(), side()) for _ in range(2 if seed < 2 else between(rng, 1, 6))],
        "dtype": pick(rng, "bfloat16", "float16"),
        "extras": " ".join(some_of(rng, "bias float32_bias", "c float32_c", chance=0.4)),
        "activation": activation,
        "seed": seed,
    }


def prepare_multi(case, implementation):
    """Each group is checked as a grouped product of one. The arrays of group g > 0 end in _g."""
    options, suffixes = (
        {"activation": case["activation"]},
        ["", *(f"_{g}" for g in range(1, len(case["sizes"])))],
    )
    inputs, expected = {}, {}
    for g, (m, n, k) in enumerate(case["sizes"]):
        drawn = {"dtype": case["dtype"], "extras": case["extras"], "seed": [case["seed"], g]}
        operands, cotangent, _ = grouped_reference.random_case([m], k, n, **drawn, **options)
        expected |= {
            name + suffixes[g]: x
            for name, x in grouped_reference.expect(operands, cotangent, options).items()
        }
        del operands["group_sizes"]
        inputs |= {name + suffixes[g]: x for name, x in (operands | {"d_out": cotangent}).items()}

    def call(arrays):
        lists = {name: [arrays[name + x] for x in suffixes] for name in operands}
        lists |= {name: [x[0] for x in lists[name]] for name in lists.keys() & {"rhs", "bias"}}
        outs = jfa.multi_matmul(**lists, **options, implementation=implementation)
        return {f"out{x}": out for x, out in zip(suffixes, outs, strict=True)}

    def function(inputs):
        cotangents = {f"out{x}": inputs.pop(f"d_out{x}") for x in suffixes}
        outs, vjp = jax.vjp(call, inputs)
        return outs | vjp(cotangents)[0]

    return Trial(inputs, function, expected)


def draw_kda(seed):
    rng = np.random.default_rng(seed)
    whole, any_width = pick(rng, 64, 128), functools.partial(between, rng, 1)
    forms = [  # B, T, H, K, V
        (between(rng, 1, 3), between(rng, 1, 8), between(rng, 1, 3), any_width(128), any_width(128)),
        (2, near_multiple(rng, [32], 128), between(rng, 1, 3), any_width(64), any_width(64)),
        (between(rng, 1, 2), near_multiple(rng, [16, 32], 160), between(rng, 1, 2), whole, whole),
        (1, between(rng, 300, 1500), 1, any_width(128), any_width(72)),  # A long row.
        (between(rng, 12, 20), between(rng, 1, 70), 12, *pick(rng, (8, 8), (72, 4), (4, 72))),  # Many blocks.
    ]
    *shape, value_dim = forms[seed % len(forms)]
    options = (
        "initial_state",
        "final_state",
        "segments shared_segments",
        "scale traced_scale",
        "narrow_gates",
        "one_decay",
        "one_key_head",
    )
    return {
        "inputs": pick(rng, *(name for name in kda_reference.CASES if name != "segments"), "random"),
        "dtype": pick(rng, "bfloat16", "float16"),
        "shape": tuple(shape),
        "value_dim": value_dim,
        "options": some_of(rng, *options, chance=0.4),
        "seed": seed,
    }


def prepare_kda(case, implementation):
    """No entry is unused: a NaN spreads through its chunk, as docs/kda.md says."""
    rng, options, dtype = np.random.default_rng([case["seed"], 1]), case["options"], jnp.dtype(case["dtype"])
    form = {
        "one_decay": "one_decay" in options,
        "group": case["shape"][2] if "one_key_head" in options else 1,
    }
    arrays, ids = kda_reference.draw(
        case["inputs"], dtype, case["shape"], case["value_dim"], case["seed"], **form
    )
    inputs = dict(zip(kda_reference.INPUTS, arrays[: 5 + ("initial_state" in options)], strict=False))
    drawn = kda_reference.draw_cotangents(arrays)[: 1 + ("final_state" in options)]
    cotangents = dict(zip(kda_reference.RESULTS, drawn, strict=False))
    if {"segments", "shared_segments"} & set(options):
        ids = (rng.random(ids.shape) < pick(rng, 0.01, 0.1, 0.5)).cumsum(1, np.int32) % 3
        inputs["segment_ids"] = ids if "segments" in options else ids[0]
    if "scale" in options:
        inputs["scale"] = pick(rng, -0.3, 0.01, 0.25)
    if "traced_scale" in options:  # It multiplies the rounded output, so only a power of two adds no error.
        inputs["scale"] = np.asarray(pick(rng, 2, -1) * case["shape"][3] ** -0.5, np.float32)
    if "narrow_gates" in options:
        inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in ("g", "beta")}
    expected = kda_reference.expect_by_name(
        inputs, cotangents, kda_reference.margins_of(implementation, dtype)
    )

    def function(inputs):
        given = {name: inputs.pop(f"d_{name}") for name in cotangents}

        def call(moving):
            results = jfa.chunk_kda(
                **inputs | moving, output_final_state="state" in given, implementation=implementation
            )
            return dict(zip(given, results, strict=False))

        results, vjp = jax.vjp(call, {name: x for name, x in inputs.items() if name in expected})
        return results | vjp(given)[0]

    return Trial(inputs | {f"d_{name}": x for name, x in cotangents.items()}, function, expected)


def draw_loss(seed):
    rng = np.random.default_rng(seed)
    forms = [  # tokens, features, vocabulary
        ((between(rng, 1, 4), between(rng, 1, 9)), between(rng, 1, 40), between(rng, 2, 300)),
        ((near_multiple(rng, [64, 128], 600),), 8 * between(rng, 1, 20), near_multiple(rng, [64, 192], 2000)),
        ((between(rng, 1, 300),), 8 * between(rng, 1, 60), between(rng, 30_000, 70_000)),
    ]
    return {
        "shape": forms[seed % len(forms)],
        "dtype": pick(rng, "bfloat16", "bfloat16", "float16"),
        "options": some_of(rng, "weights", "soft_cap", "z_loss", "narrow_table", chance=0.35),
        "seed": seed,
    }


def prepare_loss(case, implementation):
    """A token of weight 0 has a target outside the vocabulary."""
    rng, options, dtype = np.random.default_rng([case["seed"], 1]), case["options"], jnp.dtype(case["dtype"])
    table_dtype = dtype if "narrow_table" in options else jnp.float32
    arrays = cross_entropy_reference.inputs(*case["shape"], dtype, table_dtype, case["seed"])
    inputs = dict(zip(("hidden", "table", "targets"), arrays, strict=True))
    if "weights" in options:
        is_ignored = rng.random(case["shape"][0]) < 0.2
        inputs["weights"] = np.where(is_ignored, 0, rng.random(is_ignored.shape, np.float32))
        inputs["targets"][is_ignored] = pick(rng, -100, 2**31 - 1)
    if "soft_cap" in options:
        inputs["logits_soft_cap"] = pick(rng, 2.0, 30.0)
    if "z_loss" in options:
        inputs["z_loss"] = pick(rng, 1e-4, 0.02)

    def function(inputs):
        found = cross_entropy_reference.loss_and_gradients(**inputs, implementation=implementation)
        return dict(zip(("out", "hidden", "table"), found, strict=True))

    return Trial(inputs, function, cross_entropy_reference.expect(**inputs))


def draw_norm(seed):
    rng = np.random.default_rng(seed)
    forms = [
        (between(rng, 1, 4), between(rng, 1, 9), 4 * between(rng, 4, 70)),
        (near_multiple(rng, [132, 660], 3000), 4 * near_multiple(rng, [32, 64], 256)),
        (between(rng, 1, 300), 4 * between(rng, 256, 1024)),
    ]
    branch = ["branch", *some_of(rng, "branch_bias", "keep", chance=0.5)] if rng.random() < 0.8 else []
    return {
        "shape": forms[seed % len(forms)],
        "dtype": pick(rng, "bfloat16", "float16"),
        "is_centred": pick(rng, True, False),
        "parts": [*branch, *some_of(rng, "bias", chance=0.5)],
        "seed": seed,
    }


def prepare_norm(case, implementation):
    """The branch is NaN where dropout drops it."""
    arrays, cotangents = norm_reference.draw(case["shape"], case["dtype"], case["parts"], case["seed"])
    expected = norm_reference.expect(arrays, cotangents, case["is_centred"])
    if "keep" in arrays:
        arrays["branch"][~arrays["keep"]] = np.nan

    def function(inputs):
        given = inputs.pop("d_sum"), inputs.pop("d_out")
        options = {"is_centred": case["is_centred"], "implementation": implementation}
        return norm_reference.with_gradients(inputs, given, **options)

    return Trial(arrays | {"d_sum": cotangents[0], "d_out": cotangents[1]}, function, expected)


def draw_paged(seed):
    rng = np.random.default_rng(seed)
    count, most_queries, most_keys = [(3, 9, 80), (4, 200, 600), (40, 1, 3000), (6, 70, 6000)][seed % 4]
    queries = [pick(rng, 0, 1, most_queries, between(rng, 1, most_queries)) for _ in range(count - 1)]
    queries.append(most_queries)
    is_narrow, is_latent, kv_heads = rng.random() < 0.3, seed > 1 and rng.random() < 0.15, between(rng, 1, 3)
    dims = [16 * between(rng, 1, 16) if is_narrow else 8 * between(rng, 1, 32) for _ in range(2)]
    return {
        "lengths": [n + pick(rng, 0, between(rng, 0, most_keys), between(rng, 0, 64)) for n in queries],
        "queries": None if most_queries == 1 and rng.random() < 0.5 else queries,
        "heads": (kv_heads * pick(rng, 1, 2, 3, 4, 8, 12), kv_heads),
        "dims": (576, 512) if is_latent else pick(rng, dims, (128, 128)),
        "page_size": pick(rng, 16, 32, 48, 64, 256),
        "dtype": pick(rng, "bfloat16", "float16"),
        "page_dtype": "float8_e4m3fn" if is_narrow else None,
        "latent": is_latent,
        "padding": pick(rng, 0, 3, 300),
        "window": pick(rng, None, None, between(rng, 0, 40), between(rng, 0, most_keys)),
        "options": some_of(rng, "logits_soft_cap", "sinks", "key_scale", "value_scale", chance=0.3),
        "seed": seed,
    }


def prepare_paged(case, implementation):
    rng, (heads, kv_heads) = np.random.default_rng([case["seed"], 1]), case["heads"]
    inputs = paged_reference.make_batch(**{name: x for name, x in case.items() if name != "options"})
    options = {
        "logits_soft_cap": pick(rng, 2.0, 50.0),
        "sinks": 3 * rng.standard_normal(heads, np.float32),
        **{name: rng.standard_normal(kv_heads, np.float32) for name in ("key_scale", "value_scale")},
    }
    inputs |= {name: options[name] for name in case["options"]} | {"value_dim": case["dims"][1]}
    if case["window"] is not None:
        inputs["local_window_size"] = pick(rng, case["window"], np.asarray(case["window"], np.int32))
    function = functools.partial(paged_cases.attend, implementation=implementation)
    return Trial(inputs, function, paged_reference.attention(**inputs))


def draw_quantize(seed):
    rng = np.random.default_rng(seed)
    edge = functools.partial(near_multiple, rng, (8, 128))
    forms = [  # the shape, and the blocks
        ((between(rng, 2, 40), edge(500)), (1, pick(rng, 32, 128))),
        ((between(rng, 1, 3), edge(400), edge(400)), (1, 128, 128)),
        ((2, between(rng, 1, 3000), between(rng, 1, 5), edge(256)), (1, pick(rng, 64, None), 1, None)),
        ((edge(300), edge(3000)), (between(rng, 1, 200), 8 * between(rng, 1, 99))),
    ]
    shape, blocks = forms[seed % len(forms)]
    return {
        "shape": shape,
        "blocks": blocks,
        "dtype": pick(rng, "bfloat16", "float16", "float32"),
        "seed": seed,
    }


def prepare_quantize(case, implementation):
    x = quantize_cases.draw(case["shape"], jnp.dtype(case["dtype"]), case["seed"])
    exact = dict(zip(("out", "scale"), quantize_cases.reference(x, case["blocks"]), strict=True))

    def function(inputs):
        found = jfa.quantize(inputs["x"], case["blocks"], implementation=implementation)
        return {"out": found.qvalue, "scale": found.scale}

    return Trial({"x": x}, function, {name: Expected(x.astype(np.float64), 0) for name, x in exact.items()})


def prepare_weight_only(case, implementation):
    """A case of the grouped product with its weights in 8 bits: the forward pass, and the rows' gradient."""
    inputs = prepare_grouped(case, implementation).inputs
    quantized, exact = quantize_cases.uneven_weights(inputs.pop("rhs"))
    options = {name: case[name] for name in ("activation", "transpose_rhs", "preferred_element_type")}
    expected = grouped_reference.expect(inputs | {"rhs": exact}, inputs["cotangent"], options)

    def function(inputs):
        lhs, cotangent = inputs.pop("lhs"), inputs.pop("cotangent")
        rhs = jfa.Quantized(inputs.pop("qvalue"), inputs.pop("scale"))
        product = functools.partial(jfa.grouped_matmul, **inputs, **options, implementation=implementation)
        out, pull_back = jax.vjp(lambda lhs: product(lhs, rhs), lhs)
        return {"out": out, "lhs": pull_back(cotangent.astype(out.dtype))[0]}

    inputs |= {"qvalue": quantized.qvalue, "scale": quantized.scale}
    return Trial(inputs, function, {name: expected[name] for name in ("out", "lhs")})


class Operator(NamedTuple):
    draw: Callable
    prepare: Callable


OPERATORS = {
    "dot_product_attention": Operator(draw_attention, prepare_attention),
    "paged_attention": Operator(draw_paged, prepare_paged),
    "grouped_matmul": Operator(draw_grouped, prepare_grouped),
    "multi_matmul": Operator(draw_multi, prepare_multi),
    "chunk_kda": Operator(draw_kda, prepare_kda),
    "linear_cross_entropy": Operator(draw_loss, prepare_loss),
    "residual_norm": Operator(draw_norm, prepare_norm),
    "quantize": Operator(draw_quantize, prepare_quantize),
    "weight_only": Operator(draw_grouped, prepare_weight_only),
}
