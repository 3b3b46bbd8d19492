"""CUTLASS flash attention and grouped GEMM for JAX."""

from ._layers.flax_attention import flax_attention, make_flax_attention
from ._ops.attention.api import dot_product_attention
from ._ops.attention.ring import from_zigzag, ring_attention, to_zigzag
from ._ops.grouped_gemm import grouped_matmul
from ._ops.kda.api import chunk_kda

__all__ = [
    "chunk_kda",
    "dot_product_attention",
    "flax_attention",
    "from_zigzag",
    "grouped_matmul",
    "make_flax_attention",
    "ring_attention",
    "to_zigzag",
]
