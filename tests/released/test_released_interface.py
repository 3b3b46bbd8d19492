"""A program written against a release's functions, classes, arguments and flags keeps working."""

import argparse
import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import pytest
from released_interface import breaks, describe, describe_object, describe_parser
from released_support import RELEASES, recorded

import jax_flashattn as jfa

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def test_the_first_release_is_kept():
    assert "0.1.0" in [release.name for release in RELEASES]


@each_release
def test_exports_signatures_and_flags_have_only_grown(release):
    assert breaks(json.loads((release / "interface.json").read_text()), describe()) == []


@each_release
def test_the_documented_custom_calls_are_all_that_export_needs(release, lower_for_cuda):
    def loss(x, weights):
        attended = jfa.dot_product_attention(x, x, x)
        mixed, _ = jfa.chunk_kda(x, x, x, x.astype(jnp.float32), x[..., 0])
        product = jfa.grouped_matmul(x[0, :, 0], weights, jnp.int32([24, 40]))
        return attended.sum() + mixed.sum() + product.sum()

    names = recorded(release)["custom_calls"]
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    export = jax.export.export(step, platforms=["cuda"], disabled_checks=checks)
    operands = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1, 64, 1, 64), (2, 64, 64)])
    text = lower_for_cuda(lambda *operands: export(*operands).call(*operands), *operands)
    assert set(re.findall(r"custom_call @(jfa_\w+)", text)) == set(names)


def is_break(old, new):
    return bool(breaks(json.loads(json.dumps(old)), new))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a, b=1, *, c=2", "a, b=1, *, c=2", False),
        ("a, b=1, *, c=2", "a, b=1, d=0, *, e=0, c=2, **more", False),
        ("a, *, c", "a=0, c=0", False),
        ("a, /", "b", False),
        ("a, b=1", "a", True),
        ("a, b=1", "a, **more", True),
        ("a, b=1", "x, b=1", True),
        ("a, b", "b, a", True),
        ("a, b=1", "a, d=0, b=1", True),
        ("a, b=1", "a, b=2", True),
        ("a, b=None", "a, b", True),
        ("a, b=1", "a, *, b=1", True),
        ("a, b=1", "a, b=1, /", True),
        ("a", "a, b", True),
        ("a", "a, *, c", True),
        ("a, **more", "a", True),
        ("*more", "a=0, *more", True),
    ],
)
def test_a_planted_change_of_signature(old, new, expected):
    assert is_break(*(describe_object("f", eval(f"lambda {text}: 0")) for text in (old, new))) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"fields": [("width", int, 8), ("depth", int, 2)]}, False),
        ({"namespace": {"kind": "a", "run": lambda self, x, y=0: 0, "stop": lambda self: 0}}, False),
        ({"fields": [("width", int, 16)]}, True),
        ({"fields": []}, True),
        ({"namespace": {"kind": "a"}}, True),
        ({"namespace": {"kind": "b", "run": lambda self, x: 0}}, True),
        ({"namespace": {"kind": "a", "run": lambda self, y: 0}}, True),
        ({"bases": ()}, True),
    ],
)
def test_a_planted_change_of_class(changes, expected):
    old = {
        "fields": [("width", int, 8)],
        "bases": (argparse.Namespace,),
        "namespace": {"kind": "a", "run": lambda self, x: 0},
    }
    classes = (dataclasses.make_dataclass("C", **how) for how in (old, old | changes))
    assert is_break(*(describe_object("C", cls) for cls in classes)) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"--new": {}}, False),
        ({"--mode": {"choices": ["a", "b", "c"]}}, False),
        ({"--new": {"required": True}}, True),
        ({"--mode": None}, True),
        ({"--mode": {"choices": ["a"]}}, True),
        ({"--rate": {"type": float, "default": 2}}, True),
        ({"--rate": {"type": int, "default": 1}}, True),
        ({"--rate": {"type": float, "default": 1, "nargs": 2}}, True),
    ],
)
def test_a_planted_change_of_flags(changes, expected):
    def described(flags):
        parser = argparse.ArgumentParser()
        for flag, how in flags.items():
            if how is not None:
                parser.add_argument(flag, **how)
        return describe_parser("script", parser)

    old = {"--mode": {"choices": ["a", "b"]}, "--rate": {"type": float, "default": 1}}
    assert is_break(described(old), described(old | changes)) == expected
