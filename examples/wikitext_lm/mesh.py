"""Which processes and devices train, and where each array lies."""

import contextlib
import io
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import P
from jax.experimental import multihost_utils

from jax_flashattn.models import MESH_AXES, TOKEN_SPEC, ModelConfig, weight_spec

from . import device
from .batches import Batch
from .errors import UserError, as_user_error
from .options import ProcessOptions, TrainingOptions


def join_processes(options: ProcessOptions) -> None:
    """Call it before anything asks JAX for a device. What is not given, JAX takes from the cluster."""
    given = (options.coordinator_address, options.num_processes, options.process_id)
    if options.distributed or any(value is not None for value in given):
        with as_user_error(ValueError):
            # Under Slurm or MPI, JAX gives a process one GPU unless it gets a list. An empty one hides none.
            jax.distributed.initialize(*given, local_device_ids=[] if _owns_visible_gpus() else None)


def _owns_visible_gpus() -> bool:
    """Whether this process is alone on its host, or the launcher shows it a single GPU of its own."""
    variable = os.environ.get
    if variable("JAX_LOCAL_DEVICE_IDS"):
        return False
    if len(variable("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1:
        return True
    if tasks_here := variable("OMPI_COMM_WORLD_LOCAL_SIZE"):  # Inside a Slurm job too, MPI's count holds.
        return tasks_here == "1"
    return variable("SLURM_NTASKS") == variable("SLURM_STEP_NUM_NODES", variable("SLURM_NNODES"))


def is_leader() -> bool:
    """All processes compute the same things, and this one alone prints and keeps the run's folder."""
    return jax.process_index() == 0


def leader_prints() -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if is_leader() else contextlib.redirect_stdout(io.StringIO())


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def from_leader(data: bytes) -> bytes:
    """The leader's `data`, on every process. All must call it."""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    array = np.frombuffer(data, np.uint8) if is_leader() else np.zeros(size, np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(array), np.uint8).tobytes()


def choose_mesh(options: TrainingOptions, config: ModelConfig) -> jax.sharding.Mesh | None:
    """None for a single device."""
    devices, experts, sequence = jax.devices(), options.expert_parallel, options.sequence_parallel
    tensor = options.tensor_parallel
    for name, size, flag, shards in (
        ("seq_len", options.seq_len, "sequence_parallel", sequence),
        ("num_experts", getattr(config, "num_experts", 1), "expert_parallel", experts),
        ("num_heads", config.num_heads, "tensor_parallel", tensor),
        ("num_kv_heads", getattr(config, "num_kv_heads", config.num_heads), "tensor_parallel", tensor),
        ("a device's share of seq_len", options.seq_len // sequence, "tensor_parallel", tensor),
    ):
        if size % shards:
            raise UserError(f"--{flag} is {shards}; expected a divisor of {name}, {size}.")
    # By default, as many devices as can have equal shares of a batch.
    room = len(devices) // (experts * sequence * tensor)
    fitting = (n for n in range(room, 0, -1) if options.batch_size % (n * experts) == 0)
    sizes = (options.data_parallel or next(fitting, 1), experts, sequence, tensor)
    if options.batch_size % (sizes[0] * experts):
        raise UserError(
            f"--batch_size is {options.batch_size}; expected a multiple of --data_parallel times "
            f"--expert_parallel, {sizes[0] * experts}."
        )
    count, several = math.prod(sizes), jax.process_count() > 1
    if count > len(devices) or (several and count < len(devices)):
        raise UserError(
            f"--data_parallel, --expert_parallel, --sequence_parallel and --tensor_parallel are {sizes}, for "
            f"--batch_size {options.batch_size}; expected a product of {'' if several else 'at most '}"
            f"{len(devices)}, the number of devices."
        )
    if count == 1:
        return None
    # In JAX's order of devices, the last axes stay within a host, and they are the ones that talk the most.
    axes = (*MESH_AXES, "tensor") if tensor > 1 else MESH_AXES
    return jax.sharding.Mesh(np.reshape(devices[:count], sizes[: len(axes)]), axes)


class Placement:
    """Lays batches, and trees that hold weights by name, out on a mesh. With no mesh, it changes nothing."""

    def __init__(self, mesh: jax.sharding.Mesh | None = None, *, fsdp: bool = False) -> None:
        self.mesh, self.fsdp = mesh, fsdp

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self.mesh.shape.items()) if self.mesh else "none"
        sharded = (
            ", weights sharded over data" if self.fsdp and self.mesh and self.mesh.shape["data"] > 1 else ""
        )
        return f"{sizes} ({self.mesh.size if self.mesh else 1} of {jax.device_count()} devices){sharded}"

    def shardings(self, tree: Any) -> Any:
        def sharding(path: tuple, x: Any) -> jax.NamedSharding | None:
            if self.mesh is None:
                return None
            if isinstance(tree, Batch):
                return jax.NamedSharding(self.mesh, P(*[None] * (x.ndim - 2), *TOKEN_SPEC))
            name = getattr(path[-1], "key", "") if path else ""
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return jax.NamedSharding(self.mesh, weight_spec(name, np.shape(x), fsdp=self.fsdp))

        return jax.tree.map_with_path(sharding, tree)

    def shapes(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            tree,
            self.shardings(tree),
        )

    def lower(self, function: Callable, *arguments: Any, updates_first: bool = False) -> jax.stages.Lowered:
        """Results are replicated, except that with `updates_first` a pair's first replaces that argument."""
        replicated = self.shardings(0)
        jitted = jax.jit(
            function,
            donate_argnums=(0,) if updates_first else (),
            out_shardings=(self.shardings(arguments[0]), replicated) if updates_first else replicated,
        )
        with jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext(), warnings.catch_warnings():
            if self.fsdp:  # Gathering weights is what was asked for.
                warnings.filterwarnings("ignore", "jax_flashattn.* gathers .* the experts' weights")
            return device.lower(jitted, *map(self.shapes, arguments))

    def create(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, of which each device makes its own share only. It uses the arguments up."""
        if self.mesh is None:
            return function(*arguments)
        shardings = self.shardings(jax.eval_shape(function, *arguments))
        return jax.jit(function, out_shardings=shardings, donate_argnums=range(len(arguments)))(*arguments)

    def put(self, batch: Batch) -> Batch:
        return batch if self.mesh is None else jax.tree.map(_put_shards, batch, self.shardings(batch))

    def move(self, weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Empties `weights`, so that the host frees each one as soon as the devices have their shards."""
        put = _put_shards if self.mesh else jax.device_put
        shardings = self.shardings(weights)
        return {name: put(np.asarray(weights.pop(name)), shardings[name]) for name in shardings}

    def fetch(self, weights: dict[str, jax.Array]) -> dict[str, Any]:
        """The whole of each weight, on every process. All must call it."""
        if jax.process_count() == 1:
            return weights
        return {name: multihost_utils.process_allgather(x, tiled=True) for name, x in weights.items()}


def _put_shards(x: np.ndarray, sharding: jax.NamedSharding) -> jax.Array:
    """Every process holds the whole of `x`, and sends its own devices their shares."""
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
