"""XLA's real GPU compiler, targeting H100s that need not be here.

Needs JAX's CUDA plugin and a build with kernels, but no GPU and no driver. Nothing is run.
"""

import collections
import re

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies
from jax.sharding import AxisType

from jax_flashattn._core import extension

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84000000000
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
device_description_str: "H100"
"""
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")
FREE = {"parameter", "bitcast", "get-tuple-element", "tuple"}


def h100_mesh(axis_type=AxisType.Auto, **sizes):
    """A mesh of up to 8 H100s, with axes of these names and sizes."""
    pytest.importorskip("jax_plugins", reason="needs JAX's CUDA plugin")
    if not extension.kernels:
        pytest.skip("needs a build with kernels")
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x8").devices
    grid = np.array(devices[: np.prod(list(sizes.values()))]).reshape(*sizes.values())
    return jax.sharding.Mesh(grid, tuple(sizes), (axis_type,) * len(sizes))


def compile_for(mesh, function, arrays, specs):
    def abstract(name, x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, specs.get(name, P())))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(function).trace({name: abstract(name, x) for name, x in arrays.items()})
    return traced.lower(lowering_platforms=("cuda",)).compile()


def operations(text):
    return collections.Counter(re.findall(r"[})\]] ([a-z-]+?)(?:-start)?\(", text))


def collectives(compiled):
    return set(COLLECTIVES) & operations(compiled.as_text()).keys()
