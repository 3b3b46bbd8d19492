"""Dense attention and its gradients in float64 NumPy, with a bound on each element's rounding error.

It shares no code with the package. Each bound is a few standard deviations of what rounding the operands of
that element's own sums can do, which is far less than one key's share of them.
"""

import numpy as np
from element_bounds import Expected

# The float32 figure covers the error of exp and of long sums, which the 16-bit roundings dwarf.
UNIT_ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-19}
UNDERFLOW = {"bfloat16": 1e-6, "float16": 1e-5, "float32": 1e-6}

# Logits are float32, in which a bias of -1e9 swallows the product. A test that makes logits above this
# must make them so that their rounding is beyond doubt, since the bounds leave no room for it.
HUGE = 2.0**14


def visible_keys(shape, options):
    """bool[..., heads, queries, keys], and each key's position minus each query's."""
    rows, columns = shape[-2:]

    def per_batch(name, default):
        return np.asarray(options.get(name, default), np.int64)[..., None, None, None]

    i, j = np.arange(rows)[:, None], np.arange(columns)
    distance = j - (i + per_batch("query_offset", 0))
    visible = (i < per_batch("query_seq_lengths", rows)) & (j < per_batch("key_value_seq_lengths", columns))
    window = options.get("local_window_size")
    left, right = window if np.ndim(window) else (window, window)
    if left is not None:
        visible = visible & (distance >= -int(left))
    if right is not None:
        visible = visible & (distance <= right)
    if options.get("is_causal"):
        visible = visible & (distance <= 0)
    if "segment_ids" in options:
        ids = options["segment_ids"]
        key_ids = options.get("key_value_segment_ids", ids)
        visible = visible & (ids[..., None, :, None] == key_ids[..., None, None, :])
    return np.broadcast_to(visible & options.get("mask", True), shape), distance


def sum_to(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    return x.sum(tuple(axis for axis, size in enumerate(padded) if size == 1), keepdims=True).reshape(shape)


def root_sum_square(a, b):
    """The size of a @ b's rounding error, in units of its terms' relative error."""
    return np.sqrt(np.square(a) @ np.square(b))


def reference(query, key, value, d_out, d_lse=None, kept=True, **options):
    """`Expected` out, lse and gradients by name. `kept` is dropout's pattern, [..., heads, queries, keys]."""
    dtype, group = query.dtype.name, query.shape[-2] // key.shape[-2]

    def heads_first(x):  # NaN stands in padding, which must count for nothing
        return np.nan_to_num(np.asarray(x, np.float64)).swapaxes(-2, -3)

    def as_float(name, default):
        return np.asarray(options.get(name, default), np.float64)

    q, do = heads_first(query), heads_first(d_out)
    k, v = (heads_first(x).repeat(group, -3) for x in (key, value))
    scale = as_float("scale", q.shape[-1] ** -0.5)
    products = q @ k.mT
    visible, distance = visible_keys(products.shape, options)

    logits, cap_slope = scale * products, 1.0
    if cap := options.get("logits_soft_cap"):
        logits, cap_slope = cap * np.tanh(logits / cap), np.cosh(np.clip(logits / cap, -300, 300)) ** -2
    table = as_float("relative_bias", [[0]])
    radius = table.shape[-1] // 2
    entries = np.broadcast_to(np.clip(distance, -radius, radius) + radius, products.shape)
    heads = np.broadcast_to(np.arange(len(table))[:, None, None], products.shape)
    alibi = -as_float("alibi_slopes", 0)[..., None, None] * np.abs(distance)
    for term in (as_float("bias", 0), alibi, table[heads, entries]):
        logits = logits + term
        logits = np.where(np.abs(logits) > HUGE, logits.astype(np.float32), logits)
    logits = np.where(visible, logits, -np.inf)
    sinks = as_float("sinks", -np.inf)[..., None, None]
    peak = np.nan_to_num(np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sinks), neginf=0)
    p, p_sink = np.exp(logits - peak), np.exp(sinks - peak)
    total = p.sum(-1, keepdims=True) + p_sink
    with np.errstate(divide="ignore"):
        lse = peak + np.log(total)
    p, p_sink = (x / np.where(total == 0, 1, total) for x in (p, p_sink))
    dropout = kept / (1 - options.get("dropout_rate", 0))
    weights = p * dropout
    out = weights @ v

    mean = (out * do).sum(-1, keepdims=True) - (0 if d_lse is None else d_lse.mT[..., None])
    d_logits = p * (dropout * (do @ v.mT) - mean)
    d_products = d_logits * cap_slope

    # Spreads, in units of the roundoff. `mean` comes from the rounded output, and its row shares that error.
    out_spread = root_sum_square(weights, v)
    mean_spread = np.sqrt((np.square(do) * (np.square(out) + np.square(out_spread))).sum(-1, keepdims=True))
    mean_spread += 2.0**-8 * np.abs(mean)
    shared = p * mean_spread
    magnitude = np.abs(np.nan_to_num(lse, neginf=0))
    # Large logits lose float32 bits.
    roundoff = UNIT_ROUNDOFF[dtype] + 2.0**-22 * magnitude.max(initial=0, where=magnitude <= HUGE)
    # What is rounded for the last product includes the shared error, which can be most of it where keys tie.
    rounded = np.abs(d_products) + roundoff * shared * cap_slope
    unscaled_spread = root_sum_square(rounded, k) + np.abs((shared * cap_slope) @ k)

    def expected(x, spread, dtype_roundoff=0.0):
        return Expected(
            x, (2 * roundoff + dtype_roundoff) * np.abs(x) + 3 * roundoff * spread + UNDERFLOW[dtype]
        )

    def per_query(x, spread):
        return expected(x.swapaxes(-2, -3), spread.swapaxes(-2, -3))

    def per_key(x, spread):
        x, spread = (y.reshape(*y.shape[:-3], key.shape[-2], group, *y.shape[-2:]) for y in (x, spread))
        return per_query(x.sum(-3), np.sqrt(np.square(spread).sum(-3)))

    def summed(x, spread, like):
        spread = np.sqrt(sum_to(np.square(spread), like.shape))
        return expected(sum_to(x, like.shape), spread, UNIT_ROUNDOFF[like.dtype.name])

    results = {
        "out": per_query(out, out_spread),
        "lse": Expected(lse[..., 0].mT, 5e-5 + 2e-6 * magnitude[..., 0].mT),
        "query": per_query(scale * d_products @ k, np.abs(scale) * unscaled_spread),
        "key": per_key(
            scale * d_products.mT @ q, np.abs(scale) * root_sum_square((np.abs(d_products) + shared).mT, q)
        ),
        "value": per_key(weights.mT @ do, root_sum_square(weights.mT, do)),
    }
    if "relative_bias" in options:

        def by_entry(x):
            return np.bincount((heads * table.shape[1] + entries).ravel(), x.ravel(), table.size)

        # A row's shared error adds up along the keys that read one entry, as those past the radius do.
        ends = (entries == 0, (entries == 2 * radius) & (entries > 0))
        together = sum(end * (shared * end).sum(-1, keepdims=True) for end in ends)
        spread = np.sqrt(by_entry(np.square(shared + np.abs(d_logits)) + shared * together))
        results["relative_bias"] = expected(*(x.reshape(table.shape) for x in (by_entry(d_logits), spread)))
    if "bias" in options:
        spread = shared + np.abs(d_logits)
        if options["bias"].shape[-1:] in ((), (1,)):  # a row's shared error adds up along the keys
            spread, d_logits = spread.sum(-1, keepdims=True), d_logits.sum(-1, keepdims=True)
        results["bias"] = summed(d_logits, spread, options["bias"])
    if "sinks" in options:
        spread = np.sqrt(np.square(p_sink * mean_spread).sum((-2, -1)))
        results["sinks"] = summed((-p_sink * mean).sum((-2, -1)), spread, options["sinks"])
    if isinstance(options.get("scale"), np.ndarray):
        rows = np.abs((shared * cap_slope * products).sum(-1)) + np.sqrt(
            np.square(d_products * products).sum(-1)
        )
        rows += np.sqrt(np.square(q * (d_products @ k)).sum(-1))
        results["scale"] = summed((d_products * products).sum(-1), rows, options["scale"])
    return {name: x for name, x in results.items() if name != options.get("constant")}


def only(expected, *names):
    """For a test that computes some of the results. It must say which, or a lost gradient would pass."""
    return {name: expected[name] for name in names}
