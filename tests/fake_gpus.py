"""Stand-ins for JAX's devices, for the fixtures `pretend` and `lower_for_cuda`."""

from typing import NamedTuple


class Device(NamedTuple):
    compute_capability: str
    device_kind: str = "GPU"
    core_count: int = 132


H100 = Device("9.0", "NVIDIA H100")
A100 = Device("8.0", "NVIDIA A100", 108)
