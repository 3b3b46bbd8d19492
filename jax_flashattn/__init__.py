"""CUTLASS flash attention and grouped GEMM for JAX."""

from ._core.autotune import autotune
from ._core.explain import explain
from ._core.extension import export_checks
from ._core.tuning import Tuning
from ._layers.flax_attention import flax_attention, make_flax_attention
from ._ops.attention.api import dot_product_attention
from ._ops.attention.block_mask import BlockMask, block_mask
from ._ops.attention.ring import from_zigzag, ring_attention, to_zigzag
from ._ops.cross_entropy.api import linear_cross_entropy
from ._ops.experts.api import expert_mlp
from ._ops.grouped_gemm import grouped_matmul
from ._ops.kda.api import chunk_kda
from ._ops.multi_matmul.api import multi_matmul
from ._ops.paged.api import paged_attention
from ._ops.paged.writing import write_pages
from ._ops.quantize.api import quantize
from ._ops.quantize.quantized import Quantized

__version__ = "0.1.0"
"""The version of this package."""

__all__ = [
    "BlockMask",
    "Quantized",
    "Tuning",
    "__version__",
    "autotune",
    "block_mask",
    "chunk_kda",
    "dot_product_attention",
    "expert_mlp",
    "explain",
    "export_checks",
    "flax_attention",
    "from_zigzag",
    "grouped_matmul",
    "linear_cross_entropy",
    "make_flax_attention",
    "multi_matmul",
    "paged_attention",
    "quantize",
    "ring_attention",
    "to_zigzag",
    "write_pages",
]
