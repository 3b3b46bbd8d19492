"""Modules for Flax NNX."""

from ._attention import MultiHeadAttention
from ._experts import MixtureOfExperts
from ._grouped import GroupedDense
from ._kda import KimiDeltaAttention

__all__ = ["GroupedDense", "KimiDeltaAttention", "MixtureOfExperts", "MultiHeadAttention"]
