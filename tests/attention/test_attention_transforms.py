"""Attention under JAX's transforms, alone and composed."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import Case, check, differentiate, expect, jit, make_inputs, normal, run, split_static
from attention_reference import only
from element_bounds import Expected, assert_within_bounds

import jax_flashattn as jfa

QKV = ("query", "key", "value")
SMALL = Case("causal", 21, 30, 16, heads=4, key_heads=2)


def attention(implementation, **options):
    return functools.partial(jfa.dot_product_attention, implementation=implementation, **options)


def weighted_sum(x, weights):
    return (x.astype(jnp.float32) * jnp.asarray(weights, jnp.float32)).sum()


def stacked(expectations, shape=(-1,)):
    def stack(arrays):
        return np.stack(arrays).reshape(*shape, *arrays[0].shape)

    return {
        name: Expected(*map(stack, zip(*(each[name] for each in expectations), strict=True)))
        for name in expectations[0]
    }


def in_scan(function):
    return lambda *args: jax.lax.scan(lambda _, x: (None, function(*x)), None, args)[1]


def in_cond(function):
    return lambda q, *args: jax.lax.cond(q[0, 0, 0, 0] < 100, function, lambda q, *_: q, q, *args)


def value_of_inner_vjp(function):
    return lambda *args: jax.vjp(function, *args)[0]


def saving_attention(function):
    return jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names("flash_attention"))


TRANSFORMS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "remat": jax.checkpoint,
    "save": saving_attention,
    "scan": in_scan,
    "cond": in_cond,
    "vjp": value_of_inner_vjp,
}


@pytest.mark.parametrize(
    "names",
    [
        *("vmap", "remat", "cond", "scan-save", "vmap-remat-jit", "vjp-scan"),
        *(
            pytest.param(names, marks=pytest.mark.slow)
            for names in (
                "jit",
                "save",
                "scan",
                "vjp",
                "scan-remat",
                "remat-scan",
                "save-vmap",
                "jit-vjp-vmap",
            )
        ),
    ],
)
def test_gradient_of_composition(implementation, names):
    inputs = make_inputs(SMALL)
    function = attention(implementation, is_causal=True)
    for name in reversed(names.split("-")):
        function = TRANSFORMS[name](function)

    def value_and_gradients(d_out, *args):
        out, vjp = jax.vjp(function, *args)
        return dict(zip(("out", *QKV), (out, *vjp(d_out)), strict=True))

    assert_within_bounds(
        jit(value_and_gradients)(inputs["d_out"], *map(inputs.get, QKV)), only(expect(inputs), "out", *QKV)
    )


@pytest.mark.parametrize("disable_jit", [False, True])
def test_eager(implementation, disable_jit):
    inputs = make_inputs(SMALL)
    arrays, static = split_static(inputs)
    with jax.disable_jit(disable_jit):
        assert_within_bounds(differentiate(jax.device_put(arrays) | static, implementation), expect(inputs))


MAPPABLE = Case("causal+key_lengths+bias+mask_b11s+sinks+traced_scale+d_lse", 9, 12, 8, heads=4, key_heads=2)
MIXES = [mix for n in range(1, 5) for mix in itertools.combinations((*QKV, "d_out"), n)]


def draws(case, mapped, count):
    """`count` sets of inputs that differ in the arrays named."""
    inputs, rng = make_inputs(case), np.random.default_rng(0)
    inputs["key_value_seq_lengths"] = np.int32([12, 7])
    inputs["key"], inputs["value"] = (normal(rng, inputs[name].shape, case.dtype) for name in QKV[1:])

    def redraw(x):
        if x.ndim == 0 or x.dtype == np.int32:
            return np.asarray(x * rng.uniform(0.3, 1, x.shape)).astype(x.dtype)
        return rng.permutation(x.ravel()).reshape(x.shape)

    return [inputs | {name: redraw(inputs[name]) for name in mapped} for _ in range(count)]


@pytest.mark.parametrize(
    "mapped",
    [
        ("query", "key_value_seq_lengths", "sinks"),
        ("d_out",),
        ("bias", "scale", "mask"),
        *(pytest.param(mix, marks=pytest.mark.slow) for mix in MIXES if mix != ("d_out",)),
    ],
    ids="+".join,
)
def test_vmap_of_gradient_over_any_operands_and_axes(implementation, mapped):
    each = draws(MAPPABLE, mapped, 3)
    arrays, static = split_static(each[0])
    axes = {name: min(i, arrays[name].ndim) if name in mapped else None for i, name in enumerate(arrays)}
    arrays |= {name: np.stack([inputs[name] for inputs in each], axes[name]) for name in mapped}
    function = jax.vmap(lambda arrays: differentiate(arrays | static, implementation), (axes,))
    assert_within_bounds(jit(function)(arrays), stacked(list(map(expect, each))))


def test_nested_vmap(implementation):
    outer, inner = draws(MAPPABLE, ["key", "bias"], 2), draws(MAPPABLE, ["query"], 3)
    arrays, static = split_static(outer[0])

    def function(key, bias, query):
        moved = {"key": key, "bias": bias, "query": query}
        return differentiate(jax.device_put(arrays) | static | moved, implementation)

    keys, biases, queries = (
        np.stack([x[name] for x in xs]) for name, xs in (("key", outer), ("bias", outer), ("query", inner))
    )
    actual = jit(jax.vmap(jax.vmap(function, (None, None, 0)), (0, 0, None)))(keys, biases, queries)
    assert_within_bounds(
        actual, stacked([expect(a | {"query": b["query"]}) for a in outer for b in inner], (2, 3))
    )


def test_gradient_of_vmap_sums_a_shared_bias(implementation):
    inputs = make_inputs(Case("bias", 21, 30, 16, batch=(3,)))

    def loss(bias):
        mapped = jax.vmap(attention(implementation), (0, 0, 0, None))
        return weighted_sum(mapped(*map(inputs.get, QKV), bias), inputs["d_out"])

    assert_within_bounds({"bias": jit(jax.grad(loss))(inputs["bias"])}, only(expect(inputs), "bias"))


def test_jacrev(implementation):
    inputs = make_inputs(Case("", 2, 5, 3, batch=(), heads=1))
    jacobian = jit(jax.jacrev(attention(implementation), 1))(*map(inputs.get, QKV))
    basis = np.eye(6, dtype=np.float32).reshape(6, 2, 1, 3)
    assert_within_bounds(
        {"key": jacobian}, stacked([only(expect(inputs | {"d_out": row}), "key") for row in basis], (2, 1, 3))
    )


def test_forward_mode_agrees_with_reverse():
    inputs = make_inputs(Case("window+bias+sinks+traced_scale+soft_cap+d_lse", 300, 300, 8, dtype="float32"))
    expected, rng = expect(inputs), np.random.default_rng(0)
    d_out, d_lse = inputs.pop("d_out"), inputs.pop("d_lse")
    primals, static = split_static(inputs)
    tangents = {name: normal(rng, x.shape) for name, x in primals.items()}

    def derivative(primals, tangents):
        function = attention("xla", return_residual=True, **static)
        with jax.default_matmul_precision("highest"):
            out, lse = jax.jvp(lambda arrays: function(**arrays), (primals,), (tangents,))[1]
        return weighted_sum(out, d_out) + weighted_sum(lse, d_lse)

    by_reverse = sum((expected[name].value * tangent).sum() for name, tangent in tangents.items())
    np.testing.assert_allclose(jit(derivative)(primals, tangents), by_reverse, rtol=1e-4)


def test_jacfwd_equals_jacrev():
    inputs = make_inputs(Case("bias", 3, 4, 2, dtype="float32"))
    arguments = [inputs[name] for name in (*QKV, "bias")]
    with jax.default_matmul_precision("highest"):
        forward, reverse = (jit(f(attention("xla"), (1, 3)))(*arguments) for f in (jax.jacfwd, jax.jacrev))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), forward, reverse)


@pytest.mark.parametrize("second", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("first", [jax.grad, jax.jacfwd])
def test_second_derivatives_name_the_way_out(first, second):
    x = np.ones((2, 1, 2), np.float32)
    gradient = first(lambda x: jfa.dot_product_attention(x, x, x).sum())
    with pytest.raises(NotImplementedError, match=r"first derivatives only.*jax\.nn\.dot_product_attention"):
        jax.eval_shape(second(lambda x: gradient(x).sum()), x)


def test_halves_merged_by_log_sum_exp_equal_the_whole(implementation):
    inputs = make_inputs(Case("causal", 40, 40, 16))
    attend = attention(implementation, is_causal=True, return_residual=True)

    def merged(query, key, value):
        parts = [attend(query, key[:, i : i + 20], value[:, i : i + 20], query_offset=-i) for i in (0, 20)]
        weights = jax.nn.softmax(jnp.stack([lse for _, lse in parts]), 0)
        out = (weights[..., None] * jnp.stack([out for out, _ in parts]).astype(jnp.float32)).sum(0)
        return weighted_sum(out, inputs["d_out"]), out

    gradients, out = jit(jax.grad(merged, (0, 1, 2), has_aux=True))(*map(inputs.get, QKV))
    # Each half rounds its own output and cotangent.
    expected = {name: Expected(x.value, 2 * x.bound) for name, x in expect(inputs).items()}
    assert_within_bounds(
        dict(zip(("out", *QKV), (out, *gradients), strict=True)), only(expected, "out", *QKV)
    )


def test_token_by_token_equals_the_full_pass(implementation):
    inputs = make_inputs(Case("causal", 24, 24, 16))

    def decode(query, key, value):
        def step(index):
            token = jax.lax.dynamic_slice_in_dim(query, index, 1, 1)
            options = {"query_offset": index, "key_value_seq_lengths": index + 1}
            return attention(implementation, is_causal=True, **options)(token, key, value)[:, 0]

        return jax.lax.map(step, jnp.arange(24)).swapaxes(0, 1)

    assert_within_bounds({"out": jit(decode)(*map(inputs.get, QKV))}, only(expect(inputs), "out"))


@pytest.mark.parametrize("empty", [{"t": 0}, {"s": 0}, {"batch": (0,)}], ids=["queries", "keys", "batch"])
def test_empty_axes(implementation, empty):
    check(Case("causal+bias+sinks+d_lse", **{"t": 3, "s": 4, "d": 8} | empty), implementation)


def test_alibi_slopes_are_constants():
    inputs = make_inputs(Case("alibi", 3, 4, 8, dtype="float32"))
    gradient = jax.grad(lambda x: jfa.dot_product_attention(*map(inputs.get, QKV), alibi_slopes=x).sum())
    assert not jit(gradient)(inputs["alibi_slopes"]).any()


def test_no_rank_promotion_reaches_a_strict_user():
    inputs = make_inputs(Case("window+offsets+documents+bias+alibi+sinks+traced_scale+d_lse", 5, 6, 8))
    with jax.numpy_rank_promotion("raise"):
        assert_within_bounds(run(inputs, "xla"), expect(inputs))


def test_float64_is_computed_in_float64():
    inputs = make_inputs(
        Case("window+key_lengths+bias+sinks+traced_scale+dropout", 270, 270, 8, dtype="float32")
    )
    expected = expect(inputs)
    arrays, _ = split_static(inputs)
    wide = {
        name: x.astype({"f": np.float64, "i": np.int64, "u": x.dtype}[x.dtype.kind])
        for name, x in arrays.items()
    }
    with jax.enable_x64():
        for name, x in run(inputs | wide, "xla").items():
            np.testing.assert_allclose(x, expected[name].value, atol=1e-10, err_msg=name)
