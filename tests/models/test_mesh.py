"""Training on a mesh of CPU devices, and in two processes, gives the losses of one device."""

import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P
from lm_support import as_flags, error_line, last_json, start_script, tiny_fields, write_corpus

import jax_flashattn
from jax_flashattn.models import MESH_AXES, GPT2Config, MoEConfig, SNKDAConfig, load_model, weight_spec
from wikitext_lm import mesh as meshes
from wikitext_lm import train
from wikitext_lm.options import ProcessOptions

ONE_DEVICE = {"data_parallel": 1}
EVERY_AXIS = {"data_parallel": 2, "expert_parallel": 2, "sequence_parallel": 2}


@pytest.fixture(scope="module", autouse=True)
def on_eight_devices():
    if jax.device_count() != 8:
        pytest.skip("needs 8 devices")
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """With dropout and packed articles, whose results must not depend on the mesh either."""
    data = write_corpus(tmp_path_factory.mktemp("data"))
    steps = {"max_steps": 20, "logging_steps": 1, "eval_steps": 10, "save_steps": 10, "learning_rate": 0.01}
    batches = {"tokenizer": "bytes", "batch_size": 8, "pack_articles": True, "fp32": True}
    return lambda config_class=MoEConfig: (
        {"data_dir": data, "tokenized_cache": data / "cache"} | tiny_fields(config_class) | steps | batches
    )


def run(config_class=MoEConfig, **flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train.main(config_class, as_flags(**flags))
    return output.getvalue()


@pytest.fixture(scope="module")
def one_device(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_device")
    run(**flags(), **ONE_DEVICE, output_dir=folder)
    return folder


def losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [x for record in records for name, x in record.items() if name.endswith("loss")]


def assert_same_run(folder, expected):
    assert len(losses(expected)) == 2 * 20 + 2
    np.testing.assert_allclose(losses(folder), losses(expected), rtol=1e-4)
    ours, theirs = (load_model(path).weights() for path in (folder, expected))
    for name in theirs:
        if not name.endswith("key.bias"):  # Its gradient is rounding alone, which Adam magnifies.
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "printed"),
    [
        ({}, "data 8, experts 1, sequence 1"),
        ({"expert_parallel": 4}, "data 2, experts 4, sequence 1"),
        ({"sequence_parallel": 4, "remat": True}, "data 2, experts 1, sequence 4"),
        (EVERY_AXIS, "data 2, experts 2, sequence 2"),
    ],
    ids=["data", "experts", "sequence", "all"],
)
def test_twenty_steps_give_the_losses_of_one_device(flags, one_device, tmp_path, mesh, printed):
    assert f"mesh: {printed} (8 of 8 devices)" in run(**flags(), **mesh, output_dir=tmp_path)
    assert_same_run(tmp_path, one_device)


@pytest.mark.slow
def test_a_recurrent_state_crosses_a_split_sequence(flags, tmp_path):
    shared = flags(SNKDAConfig)
    run(SNKDAConfig, **shared, **ONE_DEVICE, output_dir=tmp_path / "one")
    run(SNKDAConfig, **shared, data_parallel=2, sequence_parallel=2, output_dir=tmp_path / "mesh")
    assert_same_run(tmp_path / "mesh", tmp_path / "one")


@pytest.mark.slow
def test_learned_positions_and_accumulation_on_a_split_sequence(flags, tmp_path):
    for name, mesh in (("one", ONE_DEVICE), ("many", {"sequence_parallel": 2})):
        run(
            GPT2Config, **flags(GPT2Config), **mesh, gradient_accumulation_steps=2, output_dir=tmp_path / name
        )
    assert_same_run(tmp_path / "many", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:jax_flashattn.* gathers")
def test_sharded_weights_and_split_heads_give_the_losses_of_one_device(flags, one_device, tmp_path):
    output = run(**flags(), fsdp=True, tensor_parallel=2, sequence_parallel=2, output_dir=tmp_path)
    assert "data 2, experts 1, sequence 2, tensor 2 (8 of 8 devices), weights sharded over data" in output
    assert_same_run(tmp_path, one_device)


def four_by_two():
    return jax.sharding.Mesh(np.reshape(jax.devices(), (4, 1, 1, 2)), (*MESH_AXES, "tensor"))


@pytest.mark.parametrize(
    ("name", "shape", "plain", "sharded"),
    [
        ("0.mixer.attention.key.kernel", (16, 2, 4), P(None, "tensor", None), P("data", "tensor", None)),
        ("0.mixer.attention.key.kernel", (16, 1, 4), P(None, None, None), P("data", None, None)),
        ("0.mixer.attention.key.bias", (2, 4), P("tensor", None), P("tensor", None)),
        ("0.mixer.attention.out.kernel", (4, 6, 16), P("tensor", None, None), P("tensor", None, "data")),
        ("0.mixer.kda.out.kernel", (16, 16), P("tensor", None), P("tensor", "data")),
        ("0.feed_forward.gate.kernel", (16, 64), P(None, "tensor"), P("data", "tensor")),
        ("0.feed_forward.down.bias", (16,), P(None), P(None)),
        (
            "0.feed_forward.experts.down.kernel",
            (4, 8, 16),
            P("experts", None, None),
            P("experts", "data", None),
        ),
        ("token_embedding", (257, 16), P(None, None), P(None, "data")),
    ],
)
def test_how_a_weight_is_split(name, shape, plain, sharded):
    with jax.set_mesh(four_by_two()):
        assert (weight_spec(name, shape), weight_spec(name, shape, fsdp=True)) == (plain, sharded)
        assert weight_spec(name) == (P("experts") if "experts" in name else P())


def test_initial_weights_leave_the_host_and_adams_state_is_split_like_them():
    placement, name = meshes.Placement(four_by_two(), fsdp=True), "0.feed_forward.up.kernel"
    weight = np.arange(64, dtype=np.float32).reshape(8, 8)
    on_host = {name: jax.device_put(weight)}
    state = placement.create(train.initial_state, placement.move(on_host))
    assert not on_host
    np.testing.assert_array_equal(state.weights[name], weight)
    for arrays in (state.weights, state.adam_mean, state.adam_variance):
        assert {shard.data.shape for shard in arrays[name].addressable_shards} == {(2, 4)}


def rewind(folder):
    shutil.rmtree(folder / "checkpoint-20")
    (folder / "model.safetensors").unlink()
    return {"resume_from_checkpoint": folder}


@pytest.mark.slow
def test_two_processes_train_together_and_their_checkpoint_restores_on_other_meshes(
    flags, one_device, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folder = tmp_path / "run"
    shared = flags() | {"coordinator_address": address, "num_processes": 2, "output_dir": folder}
    shared["autotune"] = True  # Process 0 sends its tuning to the other.
    # The experts' axis comes to lie across the two processes.
    arguments = [as_flags(**shared, expert_parallel=2, sequence_parallel=2, process_id=i) for i in range(2)]
    variables = {"JAX_NUM_CPU_DEVICES": "2", "no_proxy": "127.0.0.1"}
    processes = [start_script("train_moe_wikitext103.py", each, tmp_path, **variables) for each in arguments]
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert last_json(outputs[0][0])["step"] == 20
    assert "loss" not in outputs[1][0]
    assert_same_run(folder, one_device)

    for mesh in ({"expert_parallel": 4}, {"expert_parallel": 1, **ONE_DEVICE}):
        assert "checkpoint-10" in run(**rewind(folder), **mesh, sequence_parallel=1)
        assert_same_run(folder, one_device)


TWO_HOSTS = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
SIXTEEN_TASKS = TWO_HOSTS | {"SLURM_NTASKS": "16"}


@pytest.mark.parametrize(
    ("variables", "takes_all"),
    [
        (TWO_HOSTS, True),
        (TWO_HOSTS | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, True),
        (TWO_HOSTS | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, False),
        (TWO_HOSTS | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, False),
        (SIXTEEN_TASKS, False),
        (SIXTEEN_TASKS | {"CUDA_VISIBLE_DEVICES": "5"}, True),
        (SIXTEEN_TASKS | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, True),
    ],
)
def test_a_task_takes_the_gpus_that_are_its_own(monkeypatch, variables, takes_all):
    calls = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    meshes.join_processes(ProcessOptions(distributed=True))
    assert [options.get("local_device_ids") for options in calls] == [[] if takes_all else None]


@pytest.mark.slow
def test_jax_hides_no_gpu_from_slurms_one_task_a_host():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    slurm = {
        "JOB_ID": 1,
        "STEP_NODELIST": "127.0.0.1",
        "NTASKS": 1,
        "STEP_NUM_NODES": 1,
        "PROCID": 0,
        "LOCALID": 0,
    }
    variables = {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "PYTHONPATH": os.pathsep.join(str(Path(m.__file__).parents[1]) for m in (jax_flashattn, meshes)),
    }
    program = (
        "import jax; from wikitext_lm import mesh, options;"
        "mesh.join_processes(options.ProcessOptions(distributed=True));"
        "print(jax.distributed.is_initialized(), jax.config.values['jax_cuda_visible_devices'])"
    )
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", program], env=variables, text=True, timeout=120
    )
    assert output.split() == ["True", "all"]


@pytest.mark.slow
def test_a_step_gathers_no_weights_and_no_more_than_a_pool_of_tokens(flags, tmp_path):
    arguments = as_flags(**flags() | EVERY_AXIS | {"batch_size": 12}, output_dir=tmp_path)
    step = train.Trainer(MoEConfig, *train.parse(MoEConfig, arguments)).lowered_step
    text = step.compile({"xla_backend_optimization_level": 0}).as_text()
    # Two devices' 3 x 8 tokens: their 16 features, and the weights of their 2 experts.
    assert set(re.findall(r"f32\[([\d,]*)\]\S* all-gather", text)) == {"48,16", "48,2"}
    assert "collective-permute" in text


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"data_parallel": 3}, "--batch_size is 8; expected a multiple of"),
        ({"expert_parallel": 8}, "--expert_parallel is 8; expected a divisor of num_experts, 4"),
        ({"sequence_parallel": 3}, "--sequence_parallel is 3; expected a divisor of seq_len, 16"),
        ({"tensor_parallel": 4}, "--tensor_parallel is 4; expected a divisor of num_kv_heads, 2"),
        ({"data_parallel": 4, "sequence_parallel": 4}, "expected a product of at most 8"),
    ],
)
def test_mesh_that_does_not_fit_is_refused(flags, tmp_path, mesh, message):
    assert message in error_line(run, **flags(), **mesh, output_dir=tmp_path)
    assert not any(tmp_path.iterdir())
