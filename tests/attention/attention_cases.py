"""A test case is a shape, a dtype and named features. `check` runs one against the reference, in one jit."""

import dataclasses
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_reference import reference
from element_bounds import assert_within_bounds

import jax_flashattn as jfa
from jax_flashattn._ops.attention import dropout
from jax_flashattn._ops.attention.operands import OPERANDS


@dataclasses.dataclass(frozen=True)
class Case:
    features: str = ""  # names from FEATURES, joined by "+"
    t: int = 333
    s: int = 333
    d: int = 64
    e: int | None = None  # the values' width, if not d
    batch: tuple[int, ...] = (2,)
    heads: int = 2
    key_heads: int = 1
    dtype: str = "bfloat16"

    def __str__(self):
        dims = f"d{self.d}" + (f"e{self.e}" if self.e else "")
        sizes = f"b{'x'.join(map(str, self.batch))}h{self.heads}k{self.key_heads}"
        return f"{self.features or 'plain'}-t{self.t}s{self.s}-{dims}-{sizes}-{self.dtype}"


def normal(rng, shape, dtype="float32"):
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def integers(rng, low, high, shape):
    return np.asarray(rng.integers(low, high + 1, shape), np.int32)


def documents(rng, case):
    """Up to 8 documents a row, numbered from 1, then padding numbered 0. Queries are the last of the keys."""
    length = max(case.t, case.s)
    ends = integers(rng, 0, length, (*case.batch, 8, 1))
    ids = ((np.arange(length) >= ends).sum(-2, dtype=np.int32) + 1) % 9
    if case.t == case.s:
        return {"segment_ids": ids}
    return {"segment_ids": ids[..., length - case.t :], "key_value_segment_ids": ids[..., length - case.s :]}


def scattered_segments(rng, case):
    ids = np.array([-(2**31), -1, 0, 7, 2**31 - 1], np.int32)
    return {
        "segment_ids": rng.choice(ids, (*case.batch, case.t)),
        "key_value_segment_ids": rng.choice(ids[1:], (*case.batch, case.s)),
    }


def logits_shape(case, pattern):
    """For a pattern such as "b11s", the logits' shape with 1 where it says so."""
    parts = (case.batch, (case.heads,), (case.t,), (case.s,))
    return tuple(1 if letter == "1" else n for letter, part in zip(pattern, parts, strict=True) for n in part)


def bias(pattern, dtype="float32"):
    return lambda rng, case: {"bias": normal(rng, logits_shape(case, pattern), dtype or case.dtype)}


def mask(pattern):
    return lambda rng, case: {"mask": rng.random(logits_shape(case, pattern)) < 0.7}


def patchy(rng, shape):
    """Of patches that are hidden, visible or random. Their edges cross the blocks of a block mask."""
    rows, columns = (-(-n // 150) for n in shape[-2:])
    shares = rng.choice([0, 1, 0.5], (*shape[:-2], rows, columns))
    shares[..., -1, 0] = 0.5
    return rng.random(shape) < shares.repeat(150, -2).repeat(150, -1)[..., : shape[-2], : shape[-1]]


def to_blocks(mask, **options):
    """A BlockMask from bool[heads, queries, keys], with at most one batch axis before those."""
    mask = jnp.asarray(mask if mask.ndim == 4 else mask[None])
    batch, heads = (None if n == 1 else n for n in mask.shape[:2])
    return jfa.block_mask(lambda *index: mask[index], *mask.shape[2:], batch=batch, heads=heads, **options)


def sparse_mask(pattern, form):
    """The reference reads `mask`. If there is `as_blocks`, attention gets what that makes of it."""

    def make(rng, case):
        mask = patchy(rng, logits_shape(case, pattern))
        forms = {"compact": lambda _: to_blocks_now(mask), "traced": to_blocks}
        return {"mask": mask} | ({"as_blocks": forms[form]} if form in forms else {})

    return make


def to_blocks_now(mask):
    with jax.core.eval_context():
        return to_blocks(mask)


def relative_bias(radius):
    return lambda rng, case: {"relative_bias": normal(rng, (case.heads, 2 * radius + 1))}


def infinite_bias(rng, case):
    values = normal(rng, (case.t, case.s))
    values[::3] = values[:, : case.s // 2] = -np.inf
    return {"bias": values}


def padding_bias(lowest):
    """A causal mask with left padding, as a bias: the first rows have `lowest` throughout."""

    def make(rng, case):
        j, padding = np.arange(case.s), integers(rng, case.s // 4, case.s, logits_shape(case, "b111"))
        visible = (j >= padding) & (j <= np.arange(case.t)[:, None] + case.s - case.t)
        return {"bias": np.where(visible, 0, lowest).astype(np.float32)}

    return make


def row_bias(rng, case):
    """Each row has a size of its own, so that small and huge ones share a warp."""
    sizes = np.float32([0, 500, -500, 520, -520, 2**40, -(2**40), 3e38, -3e38])
    return {"bias": rng.choice(sizes, logits_shape(case, "bht1"))}


def large_logits(rng, case):
    """The keys share a direction, which moves each row's logits by up to 800."""
    query = normal(rng, (*case.batch, case.t, case.heads, case.d), case.dtype)
    key = normal(rng, (*case.batch, case.s, case.key_heads, case.d), case.dtype)
    query[..., 0], key[..., 0] = rng.uniform(-100, 100, query.shape[:-1]), 8 * case.d**0.5
    return {"query": query, "key": key}


def huge_logits(rng, case):
    """Multiples of a power of two, so that products are exact and some tie. A few rows are 0 instead."""
    unit = 2.0 ** (9 if case.dtype == "float16" else rng.choice([12, 25, 50]))
    query = integers(rng, -2, 2, (*case.batch, case.t, case.heads, case.d))
    query *= rng.random((*query.shape[:-1], 1)) < 0.9
    key = integers(rng, -2, 2, (*case.batch, case.s, case.key_heads, case.d))
    return {name: (unit * x).astype(jnp.dtype(case.dtype)) for name, x in (("query", query), ("key", key))}


def fixed(**options):
    return lambda rng, case: options


DTYPES = ("bfloat16", "float16")
PATTERNS = [b + h + t + s for b in "b1" for h in "h1" for t in "t1" for s in "s1"]

# Each gives options of dot_product_attention. NumPy arrays among them are traced, and all else is static.
FEATURES = {
    "causal": fixed(is_causal=True),
    "bottom_right": lambda rng, case: {"is_causal": True, "query_offset": case.s - case.t},
    "window": fixed(local_window_size=(150, 37)),
    "left_window": fixed(local_window_size=(31, 0)),
    "open_left": fixed(local_window_size=(None, 40)),
    "open_right": fixed(local_window_size=(70, None)),
    "diagonal": fixed(local_window_size=0),
    "huge_window": fixed(local_window_size=2**40),
    "offsets": lambda rng, case: {"query_offset": integers(rng, -case.t // 2, case.s // 2, case.batch)},
    "negative_offset": lambda rng, case: {"is_causal": True, "query_offset": -(case.t // 2) - 1},
    "query_lengths": lambda rng, case: {"query_seq_lengths": integers(rng, 1, case.t, case.batch)},
    "key_lengths": lambda rng, case: {"key_value_seq_lengths": integers(rng, 1, case.s, case.batch)},
    "wild_lengths": lambda rng, case: {
        "query_seq_lengths": np.resize(np.int32([2**31 - 1, case.t + 1, case.t, 0, -5]), case.batch),
        "key_value_seq_lengths": np.resize(np.int32([2**31 - 1, 0, -(2**31), case.s, case.s]), case.batch),
    },
    "wild_offsets": lambda rng, case: {
        "query_offset": np.resize(np.int32([2**31 - 1, -(2**31), 3]), case.batch)
    },
    "cache": lambda rng, case: {
        "is_causal": True,
        "query_offset": (index := integers(rng, 0, case.s - case.t, case.batch)),
        "key_value_seq_lengths": np.asarray(index + case.t),
    },
    "documents": documents,
    "scattered_segments": scattered_segments,
    "left_padding": lambda rng, case: {
        "is_causal": True,
        "mask": np.arange(case.s) >= integers(rng, case.s // 2, case.s, logits_shape(case, "b111")),
    },
    "mask": mask("b1ts"),
    "bias": bias("1hts"),
    "narrow_bias": bias("bhts", dtype=None),
    "constant_bias": fixed(constant="bias"),  # It gets no gradient, which would take a general kernel.
    "infinite_bias": infinite_bias,
    "padding_bias": padding_bias(-1e9),
    "lowest_padding_bias": padding_bias(np.finfo(np.float32).min),
    "row_bias": row_bias,
    "large_logits": large_logits,
    "huge_logits": huge_logits,
    **{f"mask_{pattern}": mask(pattern) for pattern in PATTERNS},
    **{f"bias_{pattern}": bias(pattern) for pattern in PATTERNS},
    **{
        f"{form}_{pattern}": sparse_mask(pattern, form)
        for form in ("sparse", "compact", "traced")
        for pattern in ("11ts", "b1ts", "1hts", "bhts")
    },
    "padding_mask": lambda rng, case: {
        "mask": np.arange(case.s) < integers(rng, 1, case.s, logits_shape(case, "b111"))
    },
    **{f"relative_{radius}": relative_bias(radius) for radius in (0, 5, 128, 700)},
    "traced_window": fixed(local_window_size=np.int32([150, 37])),
    "traced_width": fixed(local_window_size=np.asarray(70, np.int32)),
    "traced_open_window": fixed(local_window_size=np.int32([2**31 - 1, 20])),
    "traced_shifted_window": fixed(local_window_size=np.int32([200, -70])),
    "traced_empty_window": fixed(local_window_size=np.int32([-(2**31), 3])),
    "soft_cap": fixed(logits_soft_cap=2.5),
    "wide_cap": fixed(logits_soft_cap=50.0),
    "distant_cap": fixed(logits_soft_cap=1e9),
    "far_sinks": lambda rng, case: {"sinks": np.resize(np.float32([1e3, -1e3, 1e30, 1]), case.heads)},
    "distant_sinks": lambda rng, case: {"sinks": np.geomspace(-1e12, -1e20, case.heads, dtype=np.float32)},
    "tiny_scale": fixed(scale=1e-35),
    "alibi": lambda rng, case: {"alibi_slopes": np.geomspace(0.25, 2**-8, case.heads, dtype=np.float32)},
    "sinks": lambda rng, case: {"sinks": 2 + 2 * normal(rng, case.heads)},
    "sharp": lambda rng, case: {"scale": 8 * case.d**-0.5},
    "negative_scale": lambda rng, case: {"scale": -(case.d**-0.5)},
    "zero_scale": fixed(scale=0.0),
    "traced_scale": lambda rng, case: {"scale": np.asarray(1.3 * case.d**-0.5, np.float32)},
    "dropout": lambda rng, case: {
        "dropout_rate": 0.25,
        "dropout_rng": rng.integers(2**32, size=2, dtype=np.uint32),
    },
    "broadcast_dropout": lambda rng, case: FEATURES["dropout"](rng, case) | {"broadcast_dropout": True},
    "reproducible": fixed(reproducible=True),
    "d_lse": lambda rng, case: {"d_lse": normal(rng, (*case.batch, case.t, case.heads))},
}


HUGE_BIASES = ["padding_bias", "lowest_padding_bias", "row_bias"]


def random_case(seed):
    rng = np.random.default_rng(seed)
    # One from each group at most, since a group's features set the same option.
    groups = [
        ["causal", "bottom_right", "offsets", "negative_offset"],
        ["window", "left_window", "open_left", "open_right"],
        ["query_lengths"],
        ["key_lengths"],
        ["documents", "scattered_segments"],
        [name for name in FEATURES if name.startswith("mask_")],
        [name for name in FEATURES if name.startswith("bias_")] + 3 * HUGE_BIASES,
        ["traced_scale", "negative_scale", "sharp"],
        ["dropout", "broadcast_dropout"],
        *([name] for name in ("soft_cap", "alibi", "sinks", "reproducible", "d_lse")),
    ]
    t, s = (int(rng.integers(1, rng.choice([10, 200, 600, 600]))) for _ in range(2))
    key_heads = int(rng.integers(1, 3))
    features = [rng.choice(group) for group in groups if rng.random() < 0.25]
    # Beside another term, or a greater scale, the rounding of such logits would be in doubt.
    if rng.random() < 0.4 and not any(re.search("bias|alibi|sharp", name) for name in features):
        features.append(rng.choice(["large_logits", "huge_logits"]))
    return Case(
        "+".join(features),
        t,
        s,
        d=int(rng.choice([24, 64, 72, 128, 256])),
        e=[None, None, 48][rng.integers(3)],
        batch=[(), (2,), (3,), (2, 2)][rng.integers(4)],
        heads=key_heads * int(rng.integers(1, 4)),
        key_heads=key_heads,
        dtype=DTYPES[rng.integers(2)],
    )


def make_inputs(case):
    """query, key, value, d_out and the options, with NaN past the lengths."""
    rng = np.random.default_rng(zlib.crc32(str(case).encode()))
    width = case.e or case.d
    shapes = {
        "query": (case.t, case.heads, case.d),
        "key": (case.s, case.key_heads, case.d),
        "value": (case.s, case.key_heads, width),
        "d_out": (case.t, case.heads, width),
    }
    inputs = {name: normal(rng, case.batch + shape, case.dtype) for name, shape in shapes.items()}
    for feature in filter(None, case.features.split("+")):
        inputs |= FEATURES[feature](rng, case)
    if "key_value_seq_lengths" in inputs:
        padding = np.arange(case.s) >= inputs["key_value_seq_lengths"][..., None]
        inputs["key"][padding] = inputs["value"][padding] = np.nan
    return inputs


def differentiate(inputs, implementation):
    """out, lse, and the gradient of each differentiable array by its name. Call it under jit."""
    options = dict(inputs)
    d_out, d_lse = options.pop("d_out"), options.pop("d_lse", None)
    if "as_blocks" in options:
        options["mask"] = options.pop("as_blocks")(options["mask"])
    constant = options.pop("constant", None)
    names = [row.argument for row in OPERANDS.arguments if row.differentiable and row.argument != constant]
    moving = {name: options.pop(name) for name in names if isinstance(options.get(name), jax.Array)}

    def attend(moving):
        out, lse = jfa.dot_product_attention(
            **moving, **options, implementation=implementation, return_residual=True
        )
        return (out, None if d_lse is None else lse), lse

    with jax.default_matmul_precision("highest" if d_out.dtype == jnp.float32 else None):
        (out, _), vjp, lse = jax.vjp(attend, moving, has_aux=True)
        return {"out": out, "lse": lse, **vjp((d_out, d_lse))[0]}


def jit(function):
    """On a CPU the tests' time goes into compiling, so they ask for less of it."""
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0} if on_cpu else None)


def split_static(inputs):
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    return arrays, {name: x for name, x in inputs.items() if name not in arrays}


def dropout_seeds(inputs):
    *batch, t, heads, _ = inputs["query"].shape
    s, key_heads = inputs["key"].shape[-3:-1]
    rng, broadcast = jax.random.wrap_key_data(inputs["dropout_rng"]), inputs.get("broadcast_dropout", False)
    return dropout.draw_seeds(rng, (*batch, key_heads), heads // key_heads, t, s, broadcast)


def expect(inputs):
    kept = True
    if "dropout_rng" in inputs:
        arrays, static = split_static(inputs)
        seeds = jit(lambda arrays: dropout_seeds(arrays | static))(arrays)
        rows, columns = (np.asarray(x, np.uint64) for x in seeds)
        hashes = rows[..., None] * columns[..., None, None, :] % 2**32
        kept = hashes >= int(float(np.float32(inputs["dropout_rate"])) * 2**32)
        kept = kept.reshape(*kept.shape[:-4], -1, *kept.shape[-2:])
    return reference(**inputs, kept=kept)


def run(inputs, implementation):
    arrays, static = split_static(inputs)
    return jit(lambda arrays: differentiate(arrays | static, implementation))(arrays)


def check(case, implementation):
    inputs = make_inputs(case)
    actual = run(inputs, implementation)
    assert_within_bounds(actual, expect(inputs))
    assert actual["lse"].dtype == np.float32
    assert actual["out"].dtype == inputs["query"].dtype


def over_implementations(quick=(), thorough=(), kernels_only=()):
    """Parametrises `implementation` and `case`. Thorough cases vary what only the kernels specialise on."""
    groups = ((False, list(quick)), (True, list(thorough)))
    params = [
        pytest.param(
            name, case, id=f"{name}-{case}", marks=[pytest.mark.slow] if slow and name == "xla" else []
        )
        for name in ("xla", "cutlass")
        for slow, cases in groups
        for case in cases
        if name == "xla" or case.dtype != "float32"
    ]
    params += [pytest.param("cutlass", case, id=f"cutlass-{case}") for case in kernels_only]
    return pytest.mark.parametrize(("implementation", "case"), params, indirect=["implementation"])
