"""Which rows belong to which group. Every array here may start with batch axes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Groups(NamedTuple):
    """The operands that place groups `offset` to `offset + G - 1` among the rows."""

    sizes: jax.Array  # int32[..., all groups]
    offset: jax.Array | None  # int32[...]
    num_groups: int  # G

    def bounds(self, rows: int) -> tuple[jax.Array, jax.Array]:
        """Each group's first row and the row after its last, as int32[..., G]."""
        sizes = jnp.clip(self.sizes, 0, rows)
        # A sum that saturates at `rows`, and so cannot overflow.
        ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes, axis=sizes.ndim - 1)
        edges = jnp.pad(ends, [(0, 0)] * (sizes.ndim - 1) + [(1, 0)])
        if self.offset is not None:
            total = sizes.shape[-1]
            wanted = jnp.clip(self.offset, -total, total)[..., None] + jnp.arange(
                self.num_groups + 1, dtype="int32"
            )
            edges = jnp.take_along_axis(edges, jnp.clip(wanted, 0, total), axis=-1)
        return edges[..., :-1], edges[..., 1:]

    def spread(self, values: jax.Array, rows: int) -> jax.Array:
        """From [..., G] to [..., rows, 1]: each row gets its group's value, or 0.

        A gather would transpose to a scatter-add, whose rounding differs from run to run on a GPU.
        """
        starts, ends = (bound[..., None, :] for bound in self.bounds(rows))
        row = jnp.arange(rows, dtype="int32")[:, None]
        return jnp.where((starts <= row) & (row < ends), values[..., None, :], 0).sum(-1, keepdims=True)
