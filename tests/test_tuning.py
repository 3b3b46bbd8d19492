"""`autotune`, and what a `Tuning` does to programs and files."""

import dataclasses
import json
import pathlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pinning
import pytest
from fake_gpus import A100, H100

import jax_flashattn as jfa
from jax_flashattn._core import autotune, extension, trial, tuning
from jax_flashattn._core.explain import find_uses

X = jax.ShapeDtypeStruct((2, 256, 4, 128), jnp.bfloat16)
FORWARD = "attention_forward/sm90/bfloat16/d128/plain/tiled_192x80"
BACKWARD = "attention_backward/sm90/bfloat16/d128/plain/fused_128x64"


def loss(x):
    return jfa.dot_product_attention(x, x, x, is_causal=True).astype(jnp.float32).sum()


STEP = jax.value_and_grad(loss)


@pytest.fixture
def pinned(pretend):
    """A tuning for each pass of `STEP`, neither with the rule's choice."""
    pretend(H100)
    tuning.warn_of_unusable_entry.cache_clear()
    calls = pinning.calls(STEP, X)
    return [next(iter(pinning.pins(row, calls).values())) for row in (FORWARD, BACKWARD)]


def plans(jitted):
    text = jitted.trace(X).lower(lowering_platforms=("cuda",)).as_text()
    return [plan.split(" ")[0] for plan in re.findall(r'plan = "(.*?)"', text)]


def test_a_tuning_is_part_of_the_cache_key_and_nests(pinned):
    forward, backward = pinned
    jitted = jax.jit(lambda x: STEP(x))
    assert plans(jitted) == ["", ""]
    with forward:
        assert plans(jitted) == [FORWARD, ""]
        with backward:
            assert plans(jitted) == [FORWARD, BACKWARD]
            assert [record.is_tuned for record in jfa.explain(STEP, X)] == [True, True]
        assert plans(jitted) == [FORWARD, ""]
    assert plans(jitted) == ["", ""]


def test_a_gradient_keeps_the_tuning_of_its_call(pinned):
    def tuned_loss(x):
        with pinned[0] | pinned[1]:
            return loss(x)

    assert plans(jax.jit(jax.value_and_grad(tuned_loss))) == [FORWARD, BACKWARD]


def test_an_equal_tuning_traces_nothing_again(pinned, tmp_path):
    traces = []
    jitted = jax.jit(lambda x: traces.append(x) or x)
    pinned[0].save(tmp_path / "tuning.json")
    for each in (pinned[0], jfa.Tuning.load(tmp_path / "tuning.json")):
        with each:
            jitted(1.0)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"gpu": "NVIDIA B200 with 148 SMs"}, "tuned on NVIDIA B200"),
        ({"kernel": "attention_forward/sm90/bfloat16/d128/plain/gone"}, "has no kernel .*gone"),
        ({"kernel": f"{FORWARD} kv_splits=3"}, "has no plan .*kv_splits=3"),
        ({"kernel": FORWARD.replace("bfloat16", "float16")}, "has no plan"),
    ],
)
def test_an_unusable_entry_is_ignored_with_a_warning(pinned, change, reason):
    stale = jfa.Tuning([dataclasses.replace(pinned[0].entries[0], **change)])
    with pytest.warns(UserWarning, match=f"ignores an entry.*{reason}"), stale | pinned[1]:
        assert plans(jax.jit(lambda x: STEP(x))) == ["", BACKWARD]


def test_an_exported_program_keeps_to_the_rule(pinned):
    with pinned[0]:
        export = jax.export.export(jax.jit(loss), platforms=["cuda"], disabled_checks=jfa.export_checks())
        assert 'plan = ""' in export(X).mlir_module()


def test_a_file_of_format_1_still_applies(pretend):
    pretend(H100)
    with (
        warnings.catch_warnings(action="error"),
        jfa.Tuning.load(pathlib.Path(__file__).with_name("tuning_1.json")),
    ):
        assert plans(jax.jit(lambda x: STEP(x))) == [FORWARD, BACKWARD]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_keeps_everything_however_it_is_saved_again(tmp_path, encoding):
    saved = jfa.Tuning([tuning.Entry("GPU", "jfa_x(a=bool[1])", "fast", {"rule": 2.0, "fast": 1.5})])
    path = tmp_path / "tuning.json"
    saved.save(path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    loaded = jfa.Tuning.load(path)
    assert loaded == saved and str(loaded) == str(saved)
    assert list(loaded.entries[0].milliseconds.items()) == [("rule", 2.0), ("fast", 1.5)]
    assert list(tmp_path.iterdir()) == [path]


def test_saving_through_a_link_writes_its_target(pinned, tmp_path):
    (tmp_path / "link.json").symlink_to("target.json")
    pinned[0].save(tmp_path / "link.json")
    assert jfa.Tuning.load(tmp_path / "target.json") == pinned[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "list indices"),
        ({"entries": []}, "lacks 'format_version'"),
        ({"format_version": 2, "entries": []}, "its format is 2, and this release reads 1"),
        ({"format_version": 1, "entries": [{"gpu": "a", "problem": "b"}]}, "lacks 'kernel'"),
        ({"format_version": 1, "entries": [{"gpu": "a", "problem": "b", "kernel": 3}]}, "must be strings"),
    ],
)
def test_another_file_is_refused_by_name(tmp_path, content, cause):
    (path := tmp_path / "other.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=rf"other\.json is not a tuning.*{cause}"):
        jfa.Tuning.load(path)


def test_without_a_gpu_there_is_nothing_to_tune(pretend):
    pretend()
    assert jfa.autotune(STEP, X) == jfa.Tuning()


@pytest.mark.parametrize(
    ("seconds", "wins"),
    [((0.9, 1.0), True), ((0.99, 0.99), False), ((0.5, 1.05), False), ((1.1, 1.1), False)],
)
def test_a_winner_gains_more_than_noise_and_loses_on_no_sample(seconds, wins):
    assert autotune.beats(seconds, (1.0, 1.0)) == wins


@pytest.mark.parametrize(("host_seconds", "winner"), [(40e-6, FORWARD), (45e-6, "tiled_64x128")])
def test_a_short_winner_must_keep_up_when_called_alone(pretend, monkeypatch, host_seconds, winner):
    """The programs are stand-ins that return their times. Alone, the rule's plan takes 40 microseconds."""

    def program(call, plan, repeats):
        on_gpu, on_host = (20e-6, host_seconds) if plan.name == FORWARD else (25e-6, 40e-6)
        return lambda _: max(repeats * on_gpu, on_host)

    pretend(H100)
    monkeypatch.setattr(trial, "make_samples", lambda *_: [{}])
    monkeypatch.setattr(trial, "make_comparison", lambda *_: lambda *_: {})
    monkeypatch.setattr(trial, "program", program)
    monkeypatch.setattr(autotune, "_seconds_per_run", lambda program, sample, _: float(program(sample)))
    (entry,) = jfa.autotune(loss, X).entries
    assert entry.kernel.endswith(winner)


def mixed_step(x, weights, ids, lengths, sizes):
    def model(x, weights):
        options = {"segment_ids": ids, "key_value_seq_lengths": lengths, "is_causal": True}
        x = jfa.dot_product_attention(x, x[:, :, :1], x[:, :, :1], **options)
        return jfa.grouped_matmul(x.reshape(-1, 128), weights, sizes).astype(jnp.float32).sum()

    return jax.value_and_grad(model, (0, 1))(x, weights)


def mixed_arguments():
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape).astype(X.dtype) for shape in (X.shape, (3, 128, 512)))
    ids = np.arange(512, dtype=np.int32).reshape(2, 256) // 100
    return x, weights, ids, np.int32([256, 90]), np.int32([2000, 0, 48])


@pytest.mark.parametrize("machine", [H100, A100])
@pytest.mark.filterwarnings("ignore:.*slower portable path")
def test_a_trial_is_nothing_but_the_call_repeated(pretend, machine):
    """XLA must neither drop a repeat nor have to copy an operand into another layout."""
    pretend(machine)
    for use in find_uses(mixed_step, *mixed_arguments()):
        (choice,) = use.decision.choices
        samples = jax.eval_shape(lambda use=use, choice=choice: trial.make_samples(use, choice.call))
        assert len(samples) == 2
        traced = jax.jit(trial.program(choice.call, choice.rivals[-1], repeats=3)).trace(samples[1])
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert text.count(f'plan = "{choice.rivals[-1].name}"') == text.count("has_side_effect = true") == 3
        if "query" in samples[0]:
            assert samples[0]["query"].shape == (2, 256, 1, 4, 128)  # as the caller has it


def test_a_tuned_program_gives_the_same_results(kernels):
    arguments = mixed_arguments()
    winners = jfa.autotune(mixed_step, *arguments)
    by_rule = jfa.explain(mixed_step, *arguments)
    assert {entry.target for entry in winners.entries} >= {"jfa_attention_backward", "jfa_grouped_product"}
    for entry in winners.entries:
        assert next(iter(entry.milliseconds)) in [record.kernel for record in by_rule]
        assert entry.kernel in entry.milliseconds and entry.kernel.split(" ")[0] in extension.kernels
    expected = jax.jit(mixed_step)(*arguments)
    with winners:
        assert sum(record.is_tuned for record in jfa.explain(mixed_step, *arguments)) == len(winners)
        actual = jax.jit(mixed_step)(*arguments)
    for x, y in zip(*(map(np.float32, jax.tree.leaves(x[1])) for x in (actual, expected)), strict=True):
        assert np.linalg.norm(x - y) < 2**-7 * np.linalg.norm(y)


def test_kernels_that_disagree_are_an_error(kernels, monkeypatch):
    program, rule = trial.program, jfa.explain(mixed_step, *mixed_arguments())[1].kernel

    def one_wrong_element(call, plan, repeats):
        right = program(call, plan, repeats)
        if "/forward/" not in plan.name or plan.name == rule:
            return right
        return lambda sample: {"out": right(sample)["out"].at[5, 7].add(4)}

    monkeypatch.setattr(trial, "program", one_wrong_element)
    with pytest.raises(RuntimeError, match="disagree on out in jfa_grouped_product"):
        jfa.autotune(mixed_step, *mixed_arguments())
