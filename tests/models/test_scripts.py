"""Training and evaluation as a user runs them, on a tiny model."""

import contextlib
import io
import json
import math
import resource
import shutil
import time

import filelock
import jax
import numpy as np
import pytest
import safetensors.numpy
from lm_support import (
    articles,
    as_flags,
    error_line,
    last_json,
    start_script,
    tiny_fields,
    variant_cases,
    write_corpus,
)

from jax_flashattn.models import GPT2Config, MoEConfig, load_model, variants
from wikitext_lm import checkpoint, evaluate, train
from wikitext_lm.scoring import Score

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    """Only there is training bit-reproducible. Optax does not work under strict promotion."""
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_corpus(tmp_path_factory.mktemp("data"))
    return {"data_dir": folder, "tokenized_cache": folder / "cache", "fp32": True}


def training_flags(data, config_class=GPT2Config):
    schedule = {"max_steps": 12, "logging_steps": 2, "eval_steps": 6, "save_steps": 4, "learning_rate": 0.03}
    return (
        data
        | tiny_fields(config_class)
        | schedule
        | {"tokenizer": "bytes", "batch_size": 4, "data_parallel": 1}
    )


def run(script, config_class=GPT2Config, **flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        script.main(config_class, as_flags(**flags))
    return output.getvalue()


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    """A run that was never stopped. Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("finished")
    run(train, **training_flags(data), output_dir=folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def metrics(folder):
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{name: x for name, x in record.items() if name != "tokens_per_second"} for record in records]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_results(folder, expected):
    for name in ("model.safetensors", "best/model.safetensors", "config.json"):
        assert (folder / name).read_bytes() == (expected / name).read_bytes()
    assert metrics(folder) == metrics(expected)


def test_a_run_learns_and_keeps_its_results(finished):
    assert {path.name for path in finished.glob("[!.]*")} == {
        *("config.json", "model.safetensors", "tokenizer.json", "best"),
        *("run.json", "metrics.jsonl", "loss.png", "checkpoint-8", "checkpoint-12"),
    }
    losses = [record["loss"] for record in metrics(finished) if "loss" in record]
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("model_type", variant_cases(slow=("kda", "nkda", "skda", "snkda"), without="gpt2"))
def test_each_variant_trains_and_evaluates(data, tmp_path, model_type):
    config_class = variants()[model_type]
    switches = {"pack_articles": True, "remat": True, "no-tie_word_embeddings": True, "save_steps": 0}
    flags = training_flags(data, config_class) | switches
    summary = last_json(run(train, config_class, **flags, output_dir=tmp_path))
    result = last_json(run(evaluate, config_class, **data, model=tmp_path, split="validation"))
    assert result["ppl"] == pytest.approx(summary["validation_ppl"], rel=1e-5)
    assert result["ppl"] < 64
    assert result["path"] == summary["path"] == "portable (XLA)"
    assert not load_model(tmp_path).config.tie_word_embeddings


def test_evaluation_follows_the_protocol(data, finished):
    flags = {"seq_len": 8, "stride": 5, "max_windows": 5, "norm_eps": 0.5}
    output = run(evaluate, **data, **flags, model=finished, generate=True, prompt="the ri", max_new_tokens=4)
    result = last_json(output)

    text = (data["data_dir"] / "wiki.test.raw").read_text(encoding="utf-8")
    ids = np.array(list("\n\n".join(x if x.strip() else "" for x in text.splitlines(True)).encode()))
    windows = np.stack([ids[begin : begin + 8] for begin in range(0, 25, 5)])
    model = load_model(finished, norm_eps=0.5)
    log_p = np.asarray(jax.jit(lambda: jax.nn.log_softmax(model(windows)))())
    losses = -np.take_along_axis(log_p[:, :-1], windows[:, 1:, None], -1)[..., 0]
    loss = np.concatenate([losses[0], losses[1:, 2:].ravel()]).mean()
    words = len(text.split()) + text.count("\n")
    assert result["targets"] == 27
    assert result["loss"] == pytest.approx(loss, rel=1e-5)
    assert result["ppl"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert result["word_ppl"] == pytest.approx(math.exp(loss * len(ids) / words), rel=1e-3)
    assert "\nthe ri" in output


@pytest.mark.slow
def test_resuming_after_a_kill_inside_a_save_gives_the_same_bits(finished, copy):
    (copy / "checkpoint-12").rename(copy / "checkpoint-12.partial")
    (copy / "checkpoint-12.partial/progress.json").unlink()
    (copy / "checkpoint-4.partial").mkdir()
    (copy / "model.safetensors").unlink()
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')

    output = run(train, resume_from_checkpoint=True, output_dir=copy)  # The run remembers its flags.

    assert "checkpoint-8" in output
    assert_same_results(copy, finished)
    assert not list(copy.glob("*.partial"))


@pytest.mark.slow
def test_killed_again_and_again_it_ends_with_the_same_bits(data, tmp_path):
    def start(folder):
        flags = training_flags(data) | {
            "max_steps": 40,
            "resume_from_checkpoint": True,
            "preflight_compile": True,
        }
        arguments = as_flags(**flags, output_dir=folder)
        return start_script("train_gpt2_wikitext103.py", arguments, tmp_path, XDG_CACHE_HOME=str(tmp_path))

    def finish(folder):
        process = start(folder)
        _, errors = process.communicate()
        assert process.returncode == 0, errors

    finish(tmp_path / "whole")
    assert any((tmp_path / "jax_flashattn/xla").iterdir())

    killed = tmp_path / "killed"
    moments = [
        "run.json",
        "checkpoint-8.partial/*",
        "checkpoint-16",
        "checkpoint-24.partial/state",
        "checkpoint-40",
    ]
    for moment in moments:
        with start(killed) as process:
            while process.poll() is None and not list(killed.glob(moment)):
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -9, moment
    finish(killed)
    assert_same_results(killed, tmp_path / "whole")


@pytest.mark.slow
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(copy):
    kept = contents(copy / "checkpoint-12")
    flags = {"max_steps": 20, "learning_rate": 1e30, "save_steps": 1, "save_total_limit": 1}
    message = error_line(run, train, **flags, resume_from_checkpoint=copy)
    assert "turned nan" in message
    assert f"last good checkpoint is {copy / 'checkpoint-12'}" in message
    assert contents(copy / "checkpoint-12") == kept
    assert max(checkpoint.find_all(copy)) == 12


def test_a_run_is_replaced_only_when_asked(data, copy):
    (copy / "notes.txt").write_text("mine")
    before = contents(copy)
    flags = training_flags(data) | {"output_dir": copy}
    assert "already holds a run" in error_line(run, train, **flags)
    assert "later than checkpoint-8" in error_line(run, train, resume_from_checkpoint=copy / "checkpoint-8")
    assert "not a folder" in error_line(
        run, train, **flags | {"data_dir": copy / "no", "overwrite_output_dir": True}
    )
    assert contents(copy) == before

    flags |= {"max_steps": 2, "save_steps": 0, "eval_steps": 0}
    run(train, **flags, overwrite_output_dir=True)
    assert [record["step"] for record in metrics(copy)] == [2]
    assert not checkpoint.find_all(copy)
    assert not (copy / "best").exists()
    assert (copy / "notes.txt").read_text() == "mine"
    assert "no checkpoint to resume from" in error_line(run, train, resume_from_checkpoint=copy)


def test_two_processes_never_share_a_run(copy):
    with filelock.FileLock(copy / ".lock"):
        assert "another process" in error_line(run, train, resume_from_checkpoint=copy)


def test_resuming_refuses_another_experiment(copy, tmp_path):
    def refusal(config_class=GPT2Config, **flags):
        return error_line(run, train, config_class, resume_from_checkpoint=copy, **flags)

    other = write_corpus(tmp_path / "other")
    (other / "wiki.train.raw").write_text(articles(30, seed=9), encoding="utf-8")
    assert "training text or the tokenizer differs" in refusal(data_dir=other)
    assert "--seed is 1; expected 0" in refusal(seed=1)
    assert "--hidden_size is 32; expected 16" in refusal(hidden_size=32)
    assert "checkpoint is at step 12" in refusal(max_steps=5)
    assert "use train_gpt2_wikitext103.py" in refusal(MoEConfig)


@pytest.mark.parametrize("part", ["progress.json", "state"])
def test_a_cut_off_checkpoint_is_refused(copy, part):
    files = [path for path in copy.glob("checkpoint-12/**/*") if path.is_file() and part in path.parts]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert "checkpoint-12 is cut off" in error_line(run, train, resume_from_checkpoint=copy)


def test_a_flipped_bit_in_any_file_of_a_checkpoint_is_noticed(copy):
    files = sorted(path for path in copy.glob("checkpoint-12/**/*") if path.is_file())
    for path in sorted(files, key=lambda path: -path.stat().st_size):
        whole = path.read_bytes()
        damaged = bytearray(whole or b"\0")
        # In progress.json a digit, so that it stays JSON.
        damaged[
            whole.index(b'"weight_decay": 0.1') + 18 if path.name == "progress.json" else len(whole) // 2
        ] ^= 1
        path.write_bytes(damaged)
        assert "checkpoint-12 is cut off or damaged" in error_line(run, train, resume_from_checkpoint=copy)
        path.write_bytes(whole)


def without_additions(run):
    """Leaves the checkpoints as they were before they had checksums and a copy of the best model."""
    for folder in checkpoint.find_all(run).values():
        (folder / "SHA256SUMS").unlink(missing_ok=True)
        shutil.rmtree(folder / "best", ignore_errors=True)
        progress = json.loads((folder / "progress.json").read_text())
        progress.pop("best_since", None)
        progress["file_sizes"] = {k: n for k, n in progress["file_sizes"].items() if k.startswith("state/")}
        (folder / "progress.json").write_text(json.dumps(progress))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([], "holds []; expected an object"),
        ({"flags": []}, "flags is []; expected dict"),
        ({"flags": {"batch_size": None}}, "the flag batch_size cannot be None"),
        ({"flags": {"learning_rate": [1]}}, "the flag learning_rate cannot be [1]"),
        ({"flags": {"dtype": "int8"}}, "the flag dtype cannot be 'int8'"),
        ({"flags": {"data_dir": 5}}, "the flag data_dir cannot be 5"),
        ({"step": "12"}, "step is '12'; expected int"),
        ({"step": 3}, "step is 3; expected 12"),
        ({"history": [1]}, "history is [1]; expected list"),
        ({"history": [{"loss": 1.0}]}, "history holds {'loss': 1.0}"),
        ({"file_sizes": None}, "file_sizes is None"),
        ({"format_version": "1"}, "format_version is '1'; expected a positive integer"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_progress_of_the_wrong_shape_gets_one_line(copy, changes, message):
    without_additions(copy)
    path = copy / "checkpoint-12/progress.json"
    progress = json.loads(path.read_text())
    if changes and isinstance(changes.get("flags"), dict):
        changes = {"flags": progress["flags"] | changes["flags"]}
    path.write_text(json.dumps(changes and progress | changes))
    assert message in error_line(run, train, resume_from_checkpoint=copy)


def test_a_damaged_run_file_is_not_blamed_on_the_whole_run(tmp_path):
    (tmp_path / "run.json").write_text("[]")
    assert f"{tmp_path / 'run.json'} is cut off" in error_line(run, train, resume_from_checkpoint=tmp_path)


@pytest.fixture
def run_scripted(data, monkeypatch):
    """Trains with a validation at every step, whose losses are given. A step adds 1 to each weight."""

    def step(model, recipe, state, batch):
        weights = jax.tree.map(lambda x: x + 1, state.weights)
        return state._replace(weights=weights), {"loss": 1.0, "auxiliary_loss": 0.0, "grad_norm": 1.0}

    def start(losses, **flags):
        def scorer(trainer):
            return lambda *_, **__: Score(losses.get(trainer.progress.step, 9.0), 1, 1)

        monkeypatch.setattr(train.Trainer, "scorer", property(scorer))
        every_step = {"max_steps": 4, "eval_steps": 1, "save_steps": 1, "save_total_limit": 4}
        return last_json(run(train, **training_flags(data) | every_step | flags))

    monkeypatch.setattr(train, "train_step", step)
    monkeypatch.setattr(train.RunFolder, "plot", lambda *_: None)
    return start


def step_of_best(folder):
    return safetensors.numpy.load_file(folder / "best/model.safetensors")["ln_f.bias"][0]


@pytest.mark.parametrize(
    ("losses", "older", "elsewhere", "best"),
    [
        ({1: 2.0, 4: 1.0}, False, False, 1),
        ({1: 2.0, 4: 1.0}, False, True, 1),
        ({2: 2.0, 4: 1.0}, True, False, 2),
        ({1: 2.0}, True, True, 1),
        ({1: 2.0, 4: 1.0}, True, False, 2),  # Step 1's weights are nowhere to be had.
    ],
    ids=["earlier", "new-folder", "older-at-the-best", "older-new-folder", "older-replaced"],
)
@pytest.mark.slow
def test_best_holds_the_step_that_the_summary_names(run_scripted, tmp_path, losses, older, elsewhere, best):
    first = tmp_path / "first"
    assert run_scripted(losses, output_dir=first)["best_step"] == step_of_best(first) == max(losses)
    if older:
        without_additions(first)
    folder = tmp_path / "second" if elsewhere else first
    flags = {"output_dir": folder, "overwrite_output_dir": True}
    summary = run_scripted({}, **flags, resume_from_checkpoint=first / "checkpoint-2")
    assert summary["best_step"] == step_of_best(folder) == best


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_gets_one_line_and_leaves_no_checkpoint(data, tmp_path):
    """A limit on the size of a file stands in for the disk."""
    flags = training_flags(data) | {
        "hidden_size": 128,
        "max_steps": 1,
        "eval_steps": 0,
        "output_dir": tmp_path,
    }
    variables = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONWARNINGS": "ignore"}
    with start_script("train_gpt2_wikitext103.py", as_flags(**flags), tmp_path, **variables) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        _, errors = process.communicate()
    assert process.returncode == 1
    assert errors.endswith(f"error: could not write {tmp_path / 'checkpoint-1'}: File too large.\n")
    assert "Traceback" not in errors
    assert not (tmp_path / "checkpoint-1").exists()


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(2**60, np.uint8), lambda: jax.numpy.zeros((2**30, 2**28)).block_until_ready()],
    ids=["host", "device"],
)
@pytest.mark.slow
def test_too_little_memory_gets_one_line_and_blames_no_checkpoint(copy, monkeypatch, allocate):
    monkeypatch.setattr(checkpoint.ocp.StandardCheckpointer, "restore", lambda *_: allocate())
    message = error_line(run, train, resume_from_checkpoint=copy)
    assert message.startswith("error: out of memory")
    assert "--batch_size" in message


@pytest.mark.parametrize(
    ("script", "flag"),
    [
        *(
            (train, flag)
            for flag in ("output_dir", "resume_from_checkpoint", "data_dir", "tokenized_cache", "tokenizer")
        ),
        *((evaluate, flag) for flag in ("model", "data_dir", "tokenized_cache", "tokenizer")),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_a_url_is_refused_as_a_path(monkeypatch, script, flag):
    monkeypatch.setattr(train, "find_resumption", None)  # Nothing past the command line may run.
    monkeypatch.setattr(evaluate, "evaluate", None)
    assert f"--{flag}: got the URL gs://bucket/run" in error_line(run, script, **{flag: "gs://bucket/run"})


def test_format_1_of_the_checkpoint(finished):
    progress = json.loads((finished / "checkpoint-12/progress.json").read_text())
    assert progress["format_version"] == 1
    assert progress.keys() >= {"model_type", "flags", "data_digest", "step", "history", "file_sizes"}
    with checkpoint.ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.metadata(finished / "checkpoint-12/state").item_metadata.tree
        on_host = jax.tree.map(lambda array: np.empty(array.shape, array.dtype), stored)
        state = checkpointer.restore(finished / "checkpoint-12/state", on_host)
    assert state.keys() == {
        "step",
        "weights",
        "adam_count",
        "adam_mean",
        "adam_variance",
        "loss_scale",
        "steps_at_loss_scale",
    }
    jax.tree.map(np.testing.assert_array_equal, state["weights"], load_model(finished).weights())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_len": 9999, "max_position_embeddings": None}, "too little text"),
        ({"seq_len": 17}, "--seq_len is 17; expected at most --max_position_embeddings, 16"),
        ({"vocab_size": 100}, "vocab_size is 100; expected at least the tokenizer's, 256"),
        ({"num_heads": 5}, "expected a multiple of num_heads, 5"),
        ({"num_hidden_layers": 10**6, "vocab_size": 9}, "num_hidden_layers is 1000000; expected"),
        ({"seed": 2**63}, "expected less than 2**63"),
        ({"max_steps": 0}, "--max_steps: got 0, expected at least 1"),
        ({"learning_rate": "nan"}, "--learning_rate: got nan"),
        ({"bf16": True}, "not allowed with argument --fp32"),
        ({"demo": True}, "either it or --data_dir"),
        ({"tokenizer": __file__}, "not a whole tokenizer.json"),
        ({"resume_from_checkpoint": "nowhere"}, "neither a checkpoint nor a run"),
        ({"implementation": "cutlass"}, "implementation='cutlass' cannot serve"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_bad_training_flags_get_one_line_and_start_no_run(data, tmp_path, changes, message):
    assert message in error_line(run, train, **training_flags(data) | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": 17}, "--stride is 17; expected at most --seq_len, 16"),
        ({"seq_len": 17}, "expected at most max_position_embeddings, 16"),
        ({"hidden_size": 32}, "the config expects (256, 32)"),
        ({"generate": True, "prompt": ""}, "at least one token"),
        ({"model": "/no/such/model"}, "/no/such/model is not a folder"),
        ({"config_class": MoEConfig}, "use eval_gpt2_wikitext103.py"),
    ],
)
def test_bad_evaluation_flags_get_one_line(data, finished, changes, message):
    assert message in error_line(run, evaluate, **data | {"model": finished} | changes)


@pytest.mark.slow
def test_the_demo_needs_no_network_and_no_files(tmp_path):
    process = start_script("eval_moe_wikitext103.py", ["--demo"], tmp_path, HF_HUB_OFFLINE="1")
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    losses = [record["loss"] for record in metrics(tmp_path / "runs/moe-demo") if "loss" in record]
    assert losses[-1] < losses[0] - 2
    assert last_json(output)["loss"] < 2.5
