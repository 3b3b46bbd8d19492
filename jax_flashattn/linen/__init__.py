"""Modules for Flax Linen."""

from ._attention import MultiHeadDotProductAttention
from ._experts import MixtureOfExperts
from ._grouped import GroupedDense

__all__ = ["GroupedDense", "MixtureOfExperts", "MultiHeadDotProductAttention"]
