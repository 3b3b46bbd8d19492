"""Each operator's table of operands against what the operator does. None of this needs a GPU.

Whoever adds an array argument and forgets a step is told here which one.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from fake_gpus import H100

import jax_flashattn as jfa
from jax_flashattn._core import DType, Operand, Operator, Table
from jax_flashattn._ops.attention import operands as attention
from jax_flashattn._ops.cross_entropy import operands as cross_entropy
from jax_flashattn._ops.grouped_gemm import operands as grouped
from jax_flashattn._ops.kda import operands as kda

ON_CPU = jax.default_backend() == "cpu"
RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def inputs(*shape):
    return normal(*shape, dtype="bfloat16")


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    function: Callable
    table: Table
    arrays: dict  # a value for every array argument; halving or inverting any of them changes the result
    options: dict = dataclasses.field(default_factory=dict)
    constants: tuple = ()  # the float arrays that are documented to get no gradient

    def loss(self, arrays, **options):
        results = jax.tree.leaves(self.function(**arrays, **self.options, **options))
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in results)

    def step(self, arrays, **options):
        floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        return jax.value_and_grad(lambda floats: self.loss(arrays | floats, **options))(floats)


ATTENTION = Subject(
    jfa.dot_product_attention,
    attention.OPERANDS,
    {
        "query": inputs(2, 8, 4, 8),
        "key": inputs(2, 10, 2, 8),
        "value": inputs(2, 10, 2, 8),
        "bias": normal(4, 8, 10),
        "alibi_slopes": normal(4),
        "mask": RNG.random((8, 10)) < 0.8,
        "relative_bias": np.linspace(-1, 1, 20, dtype=np.float32).reshape(4, 5),
        "local_window_size": np.int32([3, 2]),
        "segment_ids": np.int32([2] * 4 + [3] * 4),
        "key_value_segment_ids": np.int32([2] * 5 + [3] * 5),
        "query_seq_lengths": np.int32([8, 7]),
        "key_value_seq_lengths": np.int32([9, 10]),
        "query_offset": np.int32([2, 4]),
        "scale": np.float32(0.4),
        "sinks": normal(4),
        "dropout_rng": np.uint32([6, 7]),
    },
    {"dropout_rate": 0.25},
    constants=("alibi_slopes",),
)
GROUPED = Subject(
    jfa.grouped_matmul,
    grouped.OPERANDS,
    {
        "lhs": inputs(12, 8),
        "rhs": inputs(2, 8, 8),
        "group_sizes": np.int32([3, 4, 5]),
        "group_offset": np.int32(1),
        "alpha": normal(2),
        "beta": normal(2),
        "c": normal(12, 8),
        "bias": normal(2, 8),
    },
)
KDA = Subject(
    jfa.chunk_kda,
    kda.OPERANDS,
    {
        **{name: inputs(1, 4, 1, 8) for name in "qkv"},
        "g": -np.abs(normal(1, 4, 1, 8)),
        "beta": np.abs(normal(1, 4, 1)) / 8,
        "initial_state": normal(1, 1, 8, 8),
        "scale": np.float32(0.4),
        "segment_ids": np.int32([2, 2, 3, 3]),
    },
)
LOSS = Subject(
    jfa.linear_cross_entropy,
    cross_entropy.OPERANDS,
    {"hidden": inputs(4, 8), "table": normal(10, 8), "targets": np.int32([9, 2, 3, 5]), "weights": normal(4)},
    constants=("weights",),
)
SUBJECTS = (ATTENTION, GROUPED, KDA, LOSS)
BUFFERS = {}  # for each subject, the names that its training step passes to the handlers

each_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.function.__name__)
each_row = pytest.mark.parametrize(
    ("subject", "row"),
    [
        pytest.param(subject, row, id=f"{subject.function.__name__}-{row.argument}")
        for subject in SUBJECTS
        for row in subject.table.arguments
    ],
)


@functools.cache
def portable_step(subject):
    step = functools.partial(subject.step, implementation="xla")
    return jax.jit(step, compiler_options={"xla_backend_optimization_level": 0} if ON_CPU else None)


@each_subject
def test_every_array_argument_has_a_row_and_a_case(subject):
    parameters = inspect.signature(subject.function).parameters
    arrays = {name for name, x in parameters.items() if re.search(r"\bArray|ndarray", str(x.annotation))}
    assert {row.argument for row in subject.table.arguments} == arrays == subject.arrays.keys()


@each_row
def test_every_row_changes_the_portable_result(subject, row):
    x = subject.arrays[row.argument]
    other = (
        ~x if x.dtype == bool else (x // 2 if np.issubdtype(x.dtype, np.integer) else x / 2).astype(x.dtype)
    )
    before, after = (portable_step(subject)(subject.arrays | {row.argument: y})[0] for y in (x, other))
    assert np.isfinite([before, after]).all() and before != after


@each_row
def test_every_float_row_gets_a_gradient_or_is_a_documented_constant(subject, row):
    gradients = portable_step(subject)(subject.arrays)[1]
    assert row.differentiable == (row.argument in gradients and row.argument not in subject.constants)
    assert row.differentiable == np.any(gradients.get(row.argument, 0))


@each_row
def test_every_row_reaches_a_custom_call_or_is_an_obstacle(lower_for_cuda, subject, row):
    served = {each.argument for each in subject.table.arguments if each.kernels or each is row}
    arrays = {name: x for name, x in subject.arrays.items() if name in served}
    if not row.kernels:
        with pytest.raises(ValueError, match=f"the kernels do not take {row.argument}"):
            lower_for_cuda(functools.partial(subject.loss, implementation="cutlass"), arrays)
        return
    if subject not in BUFFERS:
        text = lower_for_cuda(
            functools.partial(subject.step, implementation="cutlass"), arrays, devices=[H100]
        )
        BUFFERS[subject] = set(",".join(re.findall(r'(?:operands|results) = "([\w,]+)"', text)).split(","))
    assert BUFFERS[subject] >= set(row.becomes or [row.name])
    if row.differentiable and getattr(row, "term", None):
        assert f"d_{row.name}" in BUFFERS[subject]


STATIC_OPTIONS = {
    "is_causal": True,
    "return_residual": True,
    "logits_soft_cap": 2.0,
    "dropout_rate": 0.25,
    "broadcast_dropout": True,
    "reproducible": True,
    "quantization": "fp8",
}


@pytest.mark.parametrize(
    "name",
    [name for name in inspect.signature(jfa.dot_product_attention).parameters if name != "implementation"],
)
def test_cudnn_gets_every_argument_or_refuses_it(monkeypatch, name):
    signature = inspect.signature(jax.nn.dot_product_attention)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: signature.bind(*a, **k).arguments)
    values = ATTENTION.arrays | STATIC_OPTIONS
    names = ["query", "key", "value", name, *["dropout_rate"] * ("dropout" in name)]
    call = functools.partial(
        jfa.dot_product_attention, **{n: values[n] for n in names}, implementation="cudnn"
    )
    if name in signature.parameters:
        np.testing.assert_array_equal(call()[name], values[name])
    else:
        with pytest.raises(ValueError, match=rf"lacks .*\b{name}\b"):
            call()


@pytest.mark.parametrize(
    "row", [row for row in attention.OPERANDS.rows if row.term or row.visible], ids=lambda row: row.name
)
def test_a_row_that_reads_the_position_says_so(row):
    """Otherwise Flax's own decoding, which passes no position, would be silently wrong."""
    arrays = {name: ATTENTION.arrays[name] for name in ("query", "key", "value", row.argument)}
    attend = jax.jit(
        lambda offset: jfa.dot_product_attention(**arrays, query_offset=offset, implementation="xla")
    )
    assert row.reads_position == (attend(0) != attend(5)).any()


def our_equations(jaxpr):
    for equation in jaxpr.eqns:
        if "names" in equation.params and "implementation" in equation.params:
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from our_equations(inner)


@each_subject
def test_gradient_rules_pass_on_a_param_that_they_do_not_know(monkeypatch, lower_for_cuda, subject):
    call = Operator.__call__
    served = {row.argument for row in subject.table.arguments if row.kernels}
    arrays = {name: x for name, x in subject.arrays.items() if name in served}

    # Only the calls of the forward trace get the param here. The rules must hand it to the rest.
    with monkeypatch.context() as patch:
        patch.setattr(Operator, "__call__", lambda *args, **params: call(*args, **params, tag="kept"))
        jax.clear_caches()
        forward = jax.make_jaxpr(subject.loss)(arrays)
    jax.clear_caches()
    step = jax.value_and_grad(
        lambda leaves: jax.extend.core.jaxpr_as_fun(forward)(*leaves)[0], allow_int=True
    )

    leaves = jax.tree.leaves(arrays)
    tags = [equation.params.get("tag") for equation in our_equations(jax.make_jaxpr(step)(leaves).jaxpr)]
    # The loss forms its gradients in the call that gives its value.
    assert len(tags) > len(list(our_equations(forward.jaxpr))) or subject is LOSS
    assert set(tags) == {"kept"}
    assert "custom_call @jfa" in lower_for_cuda(step, leaves)
    assert "dot_general" in jax.jit(step).trace(leaves).lower(lowering_platforms=("cpu",)).as_text()


def test_a_table_refuses_what_it_does_not_list():
    with pytest.raises(ValueError, match=r"the row x names \['c', 'y'\], which its table lacks"):
        Table({"r": "row"}, [Operand("x", "rc", DType.INPUT, becomes=("y",))])
    with pytest.raises(ValueError, match="the same name"):
        Table({}, [Operand("x", "", DType.INPUT)] * 2)
    with pytest.raises(ValueError, match="expected g, t and s first, in that order"):
        attention.Row("x", "sg", DType.REAL)
    with pytest.raises(KeyError, match="d_x has no row"):
        attention.OPERANDS["d_x"]
